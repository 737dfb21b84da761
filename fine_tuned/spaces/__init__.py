"""The search spaces of `tune.py`, as Hydra configs."""
