"""Tracing ordinary torch code and compiling it. Knows torch and nothing of RL."""
