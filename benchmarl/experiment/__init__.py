"""One run: an algorithm, a task, models and a seed."""

from benchmarl.callbacks import Callback
from benchmarl.configuration.experiment import (
    CostConfig,
    EpisodesConfig,
    ExperimentConfig,
    ResumeConfig,
    RewardsConfig,
    TuningConfig,
)
from benchmarl.experiment.experiment import Experiment

__all__ = [
    "Callback",
    "CostConfig",
    "EpisodesConfig",
    "Experiment",
    "ExperimentConfig",
    "ResumeConfig",
    "RewardsConfig",
    "TuningConfig",
]
