"""`experiment.rewards` changes what is learned from, and is a nested config like any other."""

import pytest
import torch
from tensordict import TensorDict

from benchmarl.algorithms import IqlConfig
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment, ExperimentConfig, RewardsConfig
from benchmarl.hydra_config import compose_jobs
from benchmarl.storage.run_identity import get_non_default_settings
from benchmarl.training.rewards import (
    RunningRewardStandardizer,
    standardize_rewards,
    transform_rewards,
)
from support.helpers import tiny, trained

REWARD = "next", "agents", "reward"


def make_batch(rewards):
    """Return one environment's steps, the last of which is truncated, for [time, agents]."""
    reward = torch.tensor([rewards], dtype=torch.float).unsqueeze(-1)
    done = torch.zeros(*reward.shape[:2], 1, dtype=torch.bool)
    done[:, -1] = True
    agents = TensorDict(
        reward=reward, info={"shaped_reward": reward * 0 + 8}, batch_size=reward.shape[:3]
    )
    outcome = {"agents": agents, "done": done, "terminated": torch.zeros_like(done)}
    return TensorDict(next=outcome, batch_size=reward.shape[:2])


@pytest.mark.parametrize(
    ("options", "frames", "expected"),
    [
        ({}, 0, [1, 2, 0, 4]),
        ({"team_sum": True}, 0, [3, 3, 4, 4]),
        ({"scale": 10}, 0, [10, 20, 0, 40]),
        ({"shaping_frames": 100}, 75, [3, 4, 2, 6]),
        ({"shaping_frames": 100}, 150, [1, 2, 0, 4]),
        ({"shaping_frames": 100, "team_sum": True, "scale": 2}, 75, [14, 14, 16, 16]),
    ],
)
def test_rewards_are_shaped_summed_and_scaled_in_a_copy(options, frames, expected):
    batch = make_batch([[1, 2], [0, 4]])
    result = transform_rewards(batch, "agents", RewardsConfig(**options), frames)
    assert result[REWARD].flatten().tolist() == expected
    assert batch[REWARD].flatten().tolist() == [1, 2, 0, 4]
    assert not result["next", "terminated"].any()


def test_a_time_limit_can_be_learned_as_a_termination():
    batch = make_batch([[1], [2]])
    result = transform_rewards(batch, "agents", RewardsConfig(end_at_time_limit=True), 0)
    assert result["next", "terminated"].flatten().tolist() == [False, True]
    assert not batch["next", "terminated"].any()


def test_a_batch_is_standardized_by_its_real_steps():
    batch = make_batch([[1], [5], [99]])
    is_real = torch.tensor([[True, True, False]])
    result = standardize_rewards(batch, "agents", is_real)[REWARD].flatten()
    assert result[:2].tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert not standardize_rewards(make_batch([[0], [0]]), "agents", None)[REWARD].any()


def test_running_statistics_span_the_batches():
    standardizer = RunningRewardStandardizer("agents", "cpu")
    standardizer.update(make_batch([[0], [0]]))
    standardizer.update(make_batch([[4], [4]]))
    assert standardizer(make_batch([[0], [6]]))[REWARD].flatten().tolist() == pytest.approx([-1, 2])


@pytest.mark.parametrize("algorithm", ["maa2c", "vdn"])
@pytest.mark.parametrize("kind", ["batch", "running"])
def test_standardized_rewards_make_learning_independent_of_their_scale(algorithm, kind):
    def learn(**rewards):
        run = tiny("games/two_step", algorithm, rewards=rewards, evaluation=False)
        run.step()
        return torch.cat([p.flatten() for p in run.losses["agents"].parameters()])

    plain = learn(standardize=kind)
    torch.testing.assert_close(learn(standardize=kind, scale=64), plain, atol=1e-3, rtol=0)
    assert not torch.allclose(learn(), plain, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": {"scael": 2}}, "Did you mean scale"),
        ({"rewards": {"scale": 0}}, r"experiment\.rewards\.scale is 0"),
        ({"rewards": {"standardize": "batch"}, "normalize_rewards": True}, "Set only one"),
        ({"rewards": {"standardize": "batch"}, "algorithm": IqlConfig(n_step=2)}, "n_step=1"),
        ({"rewards": {"shaping_frames": 9}}, "no info named shaped_reward"),
    ],
)
def test_options_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny("games/two_step", **settings).step()


def test_only_a_changed_nested_option_names_a_run_and_a_named_one_counts_as_set():
    typed = ["experiment.rewards.scale=2", "experiment.rewards.team_sum=false"]
    (job,) = compose_jobs(["algorithm=mappo", "task=games/two_step", *typed])
    chosen = get_non_default_settings(job.saved)
    assert {k: v for k, v in chosen.items() if "rewards" in k} == {"experiment.rewards.scale": 2}
    assert job.config.rewards.is_set("team_sum")
    assert not job.config.rewards.is_set("standardize")
    assert not ExperimentConfig.get_from_yaml().rewards.is_set("team_sum")


def test_a_resumed_run_says_that_its_replay_keeps_the_old_rewards(capsys):
    run = trained("games/two_step", "iql", max_n_iters=1)
    Experiment.reload_from_file(run.folder_name, {"rewards.team_sum": True}).close()
    assert "computed with the old rewards.team_sum" in "".join(capsys.readouterr())


def test_a_nested_option_is_restored_and_can_be_patched():
    run = trained("games/two_step", rewards={"team_sum": True, "scale": 3}, max_n_iters=1)
    with pytest.raises(ConfigError, match="another scale"):
        Experiment.reload_from_file(run.folder_name, {"rewards.standardize": "batch"})
    restored = Experiment.reload_from_file(run.folder_name, {"rewards.scale": 2})
    assert restored.config.rewards == RewardsConfig(team_sum=True, scale=2)
