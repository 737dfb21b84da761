"""Tuned settings, installed as `benchmarl.fine_tuned`."""
