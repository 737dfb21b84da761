"""MAgent2."""
