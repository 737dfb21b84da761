"""Toy games whose optima are known, in plain batched torch."""
