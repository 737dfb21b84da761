"""A trained policy without its training: it acts, is exported, and stands in as an opponent."""

from benchmarl.policies.policy import Policy

__all__ = ["Policy"]
