"""The logged metrics, against values worked by hand."""

import torch
from tensordict import TensorDict

from benchmarl.environments import TaskClass
from benchmarl.environments.infos import average_final_infos
from benchmarl.rollout import episode_metrics


def make_batch():
    """Return two steps. Group "a" has two agents with rewards of their own; "b" has none."""
    rewards = torch.tensor([[1.0, 3.0], [5.0, 7.0]]).view(1, 2, 2, 1)
    shared = torch.tensor([10.0, 20.0]).view(1, 2, 1)
    results = {
        "a": {"reward": rewards, "episode_reward": rewards.cumsum(1)},
        "reward": shared,
        "episode_reward": shared.cumsum(1),
        "done": torch.tensor([False, True]).view(1, 2, 1),
        "info": {"won": torch.tensor([[torch.nan, 1.0]])},
    }
    return TensorDict({"next": results}, [1, 2])


def test_a_batch_is_summarized_by_the_mean_over_agents_and_then_over_groups():
    assert episode_metrics.summarize_batch(make_batch(), "ab") == {
        "collection/reward/reward_min": 6,
        "collection/reward/reward_mean": 9.5,
        "collection/reward/reward_max": 13,
        "collection/step_info/won": 1,
    }


def test_an_info_of_the_environment_has_one_name_for_steps_and_another_for_episodes():
    batch = make_batch().set(("next", "info", "won"), torch.tensor([[0.0, 1.0]]))

    def log(steps):
        by_episode = average_final_infos(steps, TaskClass.measure_episodes)
        metrics = episode_metrics.summarize_batch(steps, "ab") | by_episode
        return {name: value for name, value in metrics.items() if "won" in name}

    assert log(batch[:, :1]) == {"collection/step_info/won": 0}
    assert log(batch) == {"collection/step_info/won": 0.5, "collection/info/won": 1}


def test_only_finished_episodes_have_returns():
    batch = make_batch()
    assert episode_metrics.get_finished_returns(batch[:, :1], "ab") == {}
    returns = episode_metrics.get_finished_returns(batch, "ab")
    metrics = episode_metrics.summarize_returns("x", returns)
    means = [metrics[f"x/{group}reward/episode_reward_mean"] for group in ("a/", "b/", "")]
    assert means == [8, 30, 19]


def test_an_episode_is_measured_by_its_infos_and_each_agents_return():
    def log_info(batch):
        return {"collection/info/steps/all": batch.numel()}

    metrics = episode_metrics.measure_rollouts(
        [make_batch()[0]], log_info, {"a": ["a0", "a1"], "b": ["b0"]}
    )
    assert metrics == {"steps_all": [2], "a0_return": [6], "a1_return": [10], "b0_return": [30]}
