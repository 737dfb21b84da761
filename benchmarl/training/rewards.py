"""What `experiment.rewards` does to the rewards that a group learns from."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor, nn

from benchmarl.algorithms.components.running_stats import RunningMeanStd
from benchmarl.algorithms.loss_utils import masked_mean
from benchmarl.configuration.experiment import RewardsConfig
from benchmarl.errors import ConfigError
from benchmarl.policies.normalization import get_reward_keys

# This is added to a batch's standard deviation, which is 0 until a sparse reward is first found.
STD_EPSILON = 1e-5


def transform_rewards(
    batch: TensorDictBase, group: str, config: RewardsConfig, frames: int
) -> TensorDictBase:
    """Return a collected batch with the shaping, team sum, scale and time limit of `config`.

    Args:
        batch: The batch, shaped [envs, time]. It is left as it is.
        group: The name of the group.
        config: The options.
        frames: The number of frames collected so far, on which the shaping's weight depends.
    """
    changes_rewards = config.team_sum or config.shaping_frames or config.scale != 1
    if not (changes_rewards or config.end_at_time_limit):
        return batch
    batch = batch.copy()
    outcome = batch["next"]
    for part, has_agent_dim in ((outcome[group], True), (outcome, False)):
        if (reward := part.get("reward", None)) is not None:
            if config.shaping_frames:
                weight = max(1 - frames / config.shaping_frames, 0)
                shaped = _get_shaped_reward(outcome, group)
                reward = reward + weight * (shaped if has_agent_dim else shaped.sum(-2))
            if config.team_sum and has_agent_dim:
                reward = reward.sum(-2, keepdim=True).expand_as(reward)
            part["reward"] = reward * config.scale
        if config.end_at_time_limit and "done" in part:
            done = outcome["done"].unsqueeze(-2) if has_agent_dim else outcome["done"]
            part["terminated"] = part["done"] | done
    return batch


def standardize_rewards(data: TensorDictBase, group: str, active: Tensor | None) -> TensorDictBase:
    """Return a copy of `data` whose rewards have mean 0 and standard deviation 1.

    `active` says which steps [...] or agents [..., n_agents] count, if not all of them do.
    """
    data = data.copy()
    for key in get_reward_keys(group):
        if (reward := data.get(key, None)) is not None:
            mask = _fit_mask(active, reward)
            deviation = reward - masked_mean(reward, mask)
            data[key] = deviation / (masked_mean(deviation.square(), mask).sqrt() + STD_EPSILON)
    return data


class RunningRewardStandardizer(nn.Module):
    """Standardizes rewards by the mean and the standard deviation of all those collected so far."""

    def __init__(self, group: str, device: str):
        super().__init__()
        self.keys = get_reward_keys(group)
        self.moments = RunningMeanStd(device=device)

    def update(self, batch: TensorDictBase, active: Tensor | None = None) -> None:
        """Add a batch to the statistics. `active` says which agents act, if not all of them do."""
        reward = next(batch[key] for key in self.keys if key in batch)
        self.moments.update_where(reward, _fit_mask(active, reward))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Replace the rewards of `data` with standardized ones."""
        for key in self.keys:
            if (reward := data.get(key, None)) is not None:
                data.set(key, self.moments.normalize(reward))
        return data


def _fit_mask(mask: Tensor | None, reward: Tensor) -> Tensor | None:
    """Reduce a mask of agents to one of steps, if the team has only one reward."""
    return mask.any(-1) if mask is not None and mask.ndim == reward.ndim else mask


def _get_shaped_reward(outcome: TensorDictBase, group: str) -> Tensor:
    """Return each agent's shaped reward, [..., n_agents, 1]."""
    shaped = outcome.get((group, "info", "shaped_reward"), None)
    if shaped is None:
        raise ConfigError(
            f"experiment.rewards.shaping_frames is set, but the task gives the agents of {group} "
            "no info named shaped_reward. Set experiment.rewards.shaping_frames=null."
        )
    return shaped.reshape(*outcome[group].shape, 1)
