"""The collector and its rollout loop: batches, episode numbers, resets and compiled chunks."""

import pytest
import torch

from benchmarl.environments import from_pettingzoo
from benchmarl.rollout.stepper import Rollout
from support.env_toys import Toy
from support.helpers import tiny
from support.policy_toys import GRU


def test_episodes_continue_across_batches_and_are_numbered():
    collector = tiny("games/memory").collector  # Episodes have four steps, and batches six.
    first = collector.collect()
    assert first["collector", "traj_ids"].tolist() == [[0, 0, 0, 0, 2, 2], [1, 1, 1, 1, 3, 3]]
    assert collector.episode_starts.int().tolist() == [[1, 0, 0, 0, 1, 0]] * 2
    second = collector.collect(is_counted=False)
    assert second["collector", "traj_ids"].tolist() == [[2, 2, 4, 4, 4, 4], [3, 3, 5, 5, 5, 5]]
    assert collector.episode_starts.int().tolist() == [[0, 0, 1, 0, 0, 0]] * 2
    observation = "agents", "observation"
    assert torch.equal(first["next", observation][:, -1], second[observation][:, 0])
    state = collector.state_dict()
    assert (state["frames"], state["iter"]) == (12, 1)


def test_later_batches_have_the_form_of_the_first_and_share_nothing_with_earlier_ones():
    def describe(batch):
        nested = (each for each in (batch, *batch.values(True)) if not torch.is_tensor(each))
        return [(list(each.keys()), each.batch_size, each.names, each.device) for each in nested]

    collector = tiny("games/memory", compile="always").collector
    first, second = collector.collect(), collector.collect()
    form = describe(first)
    assert describe(second) == form
    second["agents", "added"] = second["agents", "observation"].zero_()
    second.names = "a", "b"
    kept = second.clone()
    assert describe(collector.collect()) == form
    assert (second == kept).all()


def test_a_loaded_state_continues_its_episodes_or_restarts_them_with_new_numbers():
    collector = tiny("games/memory", model=GRU).collector
    collector.collect()
    state, expected = collector.state_dict(), collector.collect()
    assert "hidden_gru_0" in expected["agents"]
    assert "_hidden_gru_0" not in expected["agents"]
    assert collector.load_state_dict(state)
    assert (collector.collect() == expected).all()
    assert not collector.load_state_dict(state, same_environments=False)
    assert collector.collect()["collector", "traj_ids"][:, 0].tolist() == [4, 5]
    assert collector.episode_starts[:, 0].all()


def test_actions_are_random_only_before_the_given_number_of_frames():
    settings = {"exploration_eps_init": 0, "exploration_eps_end": 0}
    collector = tiny("games/memory", "iql", off_policy_init_random_frames=12, **settings).collector
    batches = [collector.collect()["agents"] for _ in range(2)]
    is_greedy = [torch.equal(each["action"], each["action_value"].argmax(-1)) for each in batches]
    assert is_greedy == [False, True]


@pytest.mark.parametrize(
    "task",
    [lambda: "games/memory", lambda: from_pettingzoo(Toy, max_steps=4)],
    ids=["tensors", "unbatched"],
)
def test_compiled_chunks_equal_eager_steps_and_end_with_an_episode(task):
    eager, compiled = (tiny(task(), compile=mode).collector for mode in ("never", "always"))
    for _ in range(2):
        batches = compiled.collect().to_dict(), eager.collect().to_dict()
        torch.testing.assert_close(*batches, equal_nan=True)
    assert compiled.compiler.active

    def get_chunk_lengths(*, single_step=False, **options):
        with compiled.stepper.simulator.active(), torch.no_grad():
            # Episodes have four steps, so each of these rollouts begins with a new one.
            reset = compiled.env.maybe_reset
            rollout = Rollout(compiled.stepper, compiled._current, 8, reset=reset, **options)
            rollout.single_step = single_step
            lengths = [len(chunk.to_steps()) for chunk in rollout]
        compiled._current = rollout.current
        return lengths

    assert get_chunk_lengths() == [4, 4]
    assert get_chunk_lengths(buffer_steps=3) == [3, 1, 2, 2]
    assert get_chunk_lengths(single_step=True) == [1] * 8
