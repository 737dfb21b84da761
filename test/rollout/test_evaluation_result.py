"""An evaluation keeps large steps in memory only for as long as something reads them."""

import gc

import numpy as np
import pytest
import torch

from benchmarl.environments import from_pettingzoo
from benchmarl.errors import BenchmarlError
from benchmarl.experiment import Callback
from benchmarl.rollout import evaluation_result
from support.env_toys import Toy, box
from support.helpers import tiny

WIDTH, LENGTH = 5_000, 40
STEP_BYTES = 2 * 2 * 3 * WIDTH * 4  # Two episodes of three agents, with next observations.


class Wide(Toy):
    def observation_space(self, agent):
        return box(WIDTH)

    def observe(self, agent):
        return np.full(WIDTH, self.draw(), np.float32)


class Reader(Callback):
    def on_evaluation_end(self, rollouts):
        self.shapes = [rollout["agent", "observation"].shape for rollout in rollouts]


def allow_spare_bytes(monkeypatch, size):
    monkeypatch.setattr(evaluation_result, "SPARE_BYTES", size)


def bytes_in_tensors():
    gc.collect()
    storages = [o.untyped_storage() for o in gc.get_objects() if type(o) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    "metrics",
    [pytest.param([], marks=pytest.mark.slow), ["info", "agent_returns"]],
    ids=["no metrics", "metrics"],
)
def test_observations_that_nothing_reads_do_not_pile_up(metrics, monkeypatch):
    held, step = [], Wide.step

    def measured_step(self, actions):
        if self.time in (1, LENGTH - 1):
            held.append(bytes_in_tensors())
        return step(self, actions)

    run = tiny(from_pettingzoo(Wide, length=LENGTH), "ippo", evaluation_metrics=metrics)
    expected = run.evaluator.play(run.policy, 0)
    allow_spare_bytes(monkeypatch, 2 * STEP_BYTES)
    monkeypatch.setattr(Wide, "step", measured_step)
    run.evaluate()
    played = run.results.last_evaluation
    assert max(held) - held[0] < 3 * STEP_BYTES
    assert (played.mean_return, played.extra_metrics) == (
        expected.mean_return,
        expected.extra_metrics,
    )
    assert len(played.extra_metrics) == 1 + 3 * bool(metrics)  # An info, and three agents.
    with pytest.raises(BenchmarlError, match="on_evaluation_end"):
        _ = played.rollouts


def test_a_callback_gets_whole_episodes_which_are_then_dropped(monkeypatch):
    allow_spare_bytes(monkeypatch, 2 * STEP_BYTES)
    reader = Reader()
    run = tiny(from_pettingzoo(Wide, length=LENGTH), "ippo", callbacks=[reader])
    before = bytes_in_tensors()
    run.evaluate()
    assert reader.shapes == [(LENGTH, 3, WIDTH)] * 2
    assert bytes_in_tensors() - before < 3 * STEP_BYTES


def test_compiled_steps_in_a_reused_buffer_give_the_same_episodes(monkeypatch):
    run = tiny("games/masked", "ippo", task_config={"max_steps": 30}, compile="always")
    whole = torch.stack(run.evaluator.play(run.policy, 0).rollouts)
    allow_spare_bytes(monkeypatch, 40_000)
    assert (torch.stack(run.evaluator.play(run.policy, 0).rollouts) == whole).all()
    assert run.evaluator.stepper.compiler.calls > 50
