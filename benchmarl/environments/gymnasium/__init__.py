"""Gymnasium, and the suites that have its interface."""
