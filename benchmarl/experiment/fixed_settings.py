"""The settings that are decided when a run starts, and that a resumed run keeps."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import torch

from benchmarl.ranks import count_ranks
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import compatibility


@dataclasses.dataclass(frozen=True)
class FixedSettings:
    """Settings that affect results, and so stay fixed when a run is extended or moved.

    Attributes:
        threads: The number of torch's CPU threads, which affects floating-point rounding.
        compiled: Whether the run is compiled. With `compile=auto`, the first budget decides.
        first_budget: The total frames that the run was first given. Schedules have this length.
    """

    threads: int
    compiled: bool
    first_budget: int

    @classmethod
    def decide(cls, spec: RunSpec, saved: Mapping[str, Any] | None) -> Self:
        """Read the settings from the config, or from the checkpoint section `saved` if given.

        An explicit `num_threads` or `compile` in the config overrides the saved value.
        """
        config = spec.config
        threads, compiled = torch.get_num_threads(), config.is_worth_compiling(spec.on_policy)
        first_budget = config.get_max_n_frames(spec.on_policy)
        if saved is not None:
            threads, compiled = saved["platform"]["threads"], saved["platform"]["compiled"]
            first_budget = saved["first_budget"] or first_budget
        if config.compile != "auto":
            compiled = config.compile == "always"
        return cls(config.num_threads or threads, compiled, first_budget)

    def describe_platform(self, spec: RunSpec) -> dict[str, Any]:
        """Return the hardware, versions and settings that bit-identical results depend on."""
        devices = spec.config.sampling_device, spec.config.train_device
        platform = compatibility.describe_platform(
            threads=self.threads, compiled=self.compiled, devices=devices
        )
        return platform | {"ranks": count_ranks()} if count_ranks() > 1 else platform
