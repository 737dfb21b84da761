"""Compiled steps and resets around a simulator whose episodes end at different times."""

import pytest
import torch

from benchmarl.environments import from_pettingzoo
from benchmarl.models import GruConfig
from benchmarl.rollout.stepper import Rollout
from benchmarl.tensordict_utils import flatten_tensors
from support.env_toys import Toy
from support.helpers import tiny
from support.restoring import train_and_restore

# These give each of the run's transforms something to reset.
SETTINGS = {
    "model": GruConfig(4, mlp_num_cells=[4]),
    "observe_last_action": True,
    "observe_agent_id": True,
    "on_policy_n_envs_per_worker": 3,
    "on_policy_collected_frames_per_batch": 36,
    "on_policy_minibatch_size": 12,
}


class Staggered(Toy):
    """Has episodes of 2, 4 or 6 steps."""

    def reset(self, seed=None, options=None):
        self.length = 2 + 2 * (seed % 3)
        return super().reset(seed)


def test_the_compiled_resets_of_some_environments_equal_eager_ones():
    runs = [tiny(from_pettingzoo(Staggered), compile=c, **SETTINGS) for c in ("always", "never")]
    n_partial_resets = 0
    for _ in range(3):
        compiled, eager = (flatten_tensors(run.collector.collect()) for run in runs)
        torch.testing.assert_close(compiled, eager, equal_nan=True, rtol=1e-4, atol=1e-4)
        done = eager["next", "done"][:, :-1]
        n_partial_resets += (done.any(0) & ~done.all(0)).sum().item()
    assert n_partial_resets > 5
    line = f"Resets of some environments: compiled (1 graph(s), {n_partial_resets} calls).\n"
    assert line in runs[0].compile_report()


def test_without_resets_a_chunk_ends_only_when_another_episode_does():
    stepper = tiny(from_pettingzoo(Staggered), compile="always", **SETTINGS).collector.stepper
    with stepper.simulator.active(), torch.no_grad():
        chunks = []
        for chunk in Rollout(stepper, stepper.simulator.env.reset(), 20, reset=None):
            chunks.append(chunk.to_tensors()["next", "done"][..., 0])
            if chunks[-1][:, -1].all():
                break
    # The earlier chunks are still valid.
    lengths = (~torch.cat(chunks, 1)).sum(1) + 1
    ends = torch.tensor([chunk.shape[1] for chunk in chunks]).cumsum(0)
    assert ends.tolist() == lengths.unique().tolist()
    assert len(chunks) > 1


@pytest.mark.slow
def test_a_run_with_compiled_resets_restores():
    run = train_and_restore(from_pettingzoo(Staggered), compile="always", **SETTINGS)
    assert "Resets of some environments: compiled" in run.compile_report()
