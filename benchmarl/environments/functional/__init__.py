"""Environments that are written as functions of a batch of tensors, and so compile whole.

`interface.py` is what an environment's author implements, and `validation.py` checks that code.
`torchrl_env.py` plays it as a TorchRL environment, `simulator.py` saves and traces that, and
`task.py` makes it a task. `sampling.py` has random draws that need no rejection loop.
"""

from benchmarl.environments.functional.interface import (
    FunctionalEnv,
    Group,
    Observation,
    State,
    Transition,
)
from benchmarl.environments.functional.sampling import choose_among, sample_distinct

__all__ = [
    "FunctionalEnv",
    "Group",
    "Observation",
    "State",
    "Transition",
    "choose_among",
    "sample_distinct",
]
