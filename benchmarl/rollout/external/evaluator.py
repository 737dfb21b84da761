"""Scoring a run by the episodes that its clients have played, since it can play none itself."""

from __future__ import annotations

import torch
from torch import nn

from benchmarl.environments.external import NO_SIMULATOR
from benchmarl.errors import ConfigError
from benchmarl.rollout.episode_runner import StepCallback
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.rollout.evaluator import Evaluator
from benchmarl.rollout.external.feed import EpisodeFeed


class ClientEvaluator(Evaluator):
    """Reports the latest episodes that training has read.

    They were played with exploration, and by several policies, so no best policy is kept.

    Attributes:
        feed: The source of the episodes, which is assigned once the collector is built.
    """

    plays_episodes = False
    feed: EpisodeFeed

    def play(
        self,
        policy: nn.Module,
        frames: int,
        record_frame: StepCallback | None = None,
        *,
        keep: bool = True,
    ) -> Evaluation:
        if not (results := self.feed.latest_results):
            raise ConfigError(NO_SIMULATOR)
        returns = {
            group: torch.tensor([result["returns"][group] for result in results])
            for group in results[0]["returns"]
        }
        lengths = torch.tensor([result["length"] for result in results])
        metrics = {"client_logged_fraction": [result["logged"] for result in results]}
        return Evaluation(returns, lengths, metrics, is_of_clients=True)

    def keep_if_best(self, policy: nn.Module, evaluation: Evaluation) -> None:
        pass
