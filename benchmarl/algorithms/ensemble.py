"""An ensemble gives each group an algorithm of its own.

A run with `experiment.group_overrides` is an ensemble too, whose members have one class.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import EnvBase, Transform
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from benchmarl.algorithms.common import Algorithm, AlgorithmConfig, ExperimentView
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import PathLike, check_members
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig


class GroupView:
    """The `ExperimentView` of one member of an ensemble, which has that group's two configs."""

    def __init__(self, experiment: ExperimentView, group: str, algorithm_config: AlgorithmConfig):
        self._experiment = experiment
        self.config = experiment.config.of_group(group)
        self.algorithm_config = experiment.config.algorithm_of_group(group, algorithm_config)
        self.model_config = experiment.model_config
        self.critic_model_config = experiment.critic_model_config
        self.group_map = experiment.group_map
        self.observation_spec = experiment.observation_spec
        self.action_spec = experiment.action_spec
        self.state_spec = experiment.state_spec
        self.action_mask_spec = experiment.action_mask_spec
        self.action_choices = experiment.action_choices
        self.intermittent_groups = experiment.intermittent_groups

    @property
    def folder_name(self) -> Path:
        """The run's folder."""
        return self._experiment.folder_name

    def __getattr__(self, name: str) -> Any:
        # Only users' algorithms come here: they may read any attribute of `self.experiment`.
        # `vars` avoids an endless recursion while `copy` builds an instance.
        return getattr(vars(self).get("_experiment"), name)


class EnsembleAlgorithm(Algorithm):
    """Delegates each group to its own algorithm.

    A subclass can override the five required hooks and `process_loss_vals` for all members, and
    also `process_env_fun` and `get_policy_for_collection`. The training loop calls the other hooks
    on the members directly.

    Args:
        algorithm_configs_map: The config of each group's algorithm. A group that is played by an
            opponent needs none.
        experiment: The experiment that the algorithms train in.

    Attributes:
        algorithms_map: The algorithm of each group.

    Raises:
        ConfigError: If the groups are not those of the task.
    """

    def __init__(
        self, algorithm_configs_map: dict[str, AlgorithmConfig], experiment: ExperimentView
    ):
        super().__init__(experiment)
        # An opponent's group builds no networks, so any config will do for it.
        placeholder = next(iter(algorithm_configs_map.values()))
        opponents = sorted(self.experiment_config.opponents.keys() - algorithm_configs_map.keys())
        algorithm_configs_map = {**algorithm_configs_map, **dict.fromkeys(opponents, placeholder)}
        if algorithm_configs_map.keys() != self.group_map.keys():
            raise ConfigError(
                f"The ensemble has algorithms for {list(algorithm_configs_map)}, but the task's "
                f"groups are {list(self.group_map)}. Give each group one."
            )
        self.algorithm_configs_map = algorithm_configs_map
        self.algorithms_map: dict[str, Algorithm] = {}
        for group, config in algorithm_configs_map.items():
            view = GroupView(experiment, group, config)
            member = self.algorithms_map[group] = view.algorithm_config.get_algorithm(view)
            member._parent_ensemble = self
            self.has_rnn |= member.has_rnn

    def of_group(self, group: str) -> Algorithm:
        """Return the member that trains `group`."""
        return self.algorithms_map[group]

    def process_env_fun(self, env_fun: Callable[[], EnvBase]) -> Callable[[], EnvBase]:
        """Let each distinct config's algorithm wrap the environments once, as groups share them."""
        by_config = {id(config): group for group, config in self.algorithm_configs_map.items()}
        for group in by_config.values():
            env_fun = self.of_group(group).process_env_fun(env_fun)
        return env_fun

    # The members call these six on their `hook_owner`, which is this ensemble.

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        return self.of_group(group)._get_policy_for_loss(group, model_config, continuous)

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        return self.of_group(group)._get_policy_for_collection(policy_for_loss, group, continuous)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        return self.of_group(group)._get_loss(group, policy_for_loss, continuous)

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return self.of_group(group)._get_parameters(group, loss)

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        return self.of_group(group).process_batch(group, batch)

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        return self.of_group(group).process_loss_vals(group, loss_vals)

    # Each member keeps what it has built.

    def get_policy_for_loss(self, group: str) -> TensorDictModule:
        return self.of_group(group).get_policy_for_loss(group)

    def get_group_policy(self, group: str) -> TensorDictModule:
        return self.of_group(group).get_group_policy(group)

    def get_loss_and_updater(self, group: str) -> tuple[LossModule, TargetNetUpdater | None]:
        return self.of_group(group).get_loss_and_updater(group)

    def get_replay_buffer(
        self, group: str, transforms: list[Transform] | None = None
    ) -> TensorDictReplayBuffer:
        return self.of_group(group).get_replay_buffer(group, transforms)


@dataclass
class EnsembleAlgorithmConfig(AlgorithmConfig):
    """The config of an `EnsembleAlgorithm`.

    Args:
        algorithm_configs_map: The config of each group's algorithm, by the group's name.

    Raises:
        ConfigError: If the algorithms mix on-policy with off-policy, or share no action type.
    """

    algorithm_configs_map: dict[str, AlgorithmConfig]

    def __post_init__(self) -> None:
        self.check_fields("algorithm")

    def check_fields(self, where: str) -> None:
        check_members(f"{where}.algorithm_configs_map", self.algorithm_configs_map, AlgorithmConfig)
        if self.extensions:
            raise ConfigError("An ensemble has no `extensions`. List them in its members' configs.")
        names = ", ".join(type(config).__name__ for config in self._members)
        if len({config.on_policy() for config in self._members}) > 1:
            raise ConfigError(
                f"An ensemble must be all on-policy or all off-policy, but {names} are of both "
                "kinds. Choose algorithms of one kind."
            )
        if not (self.supports_continuous_actions() or self.supports_discrete_actions()):
            raise ConfigError(
                f"The ensemble's {names} have no action type in common. Choose algorithms that "
                "all take continuous actions, or all take discrete ones."
            )

    @property
    def _members(self) -> list[AlgorithmConfig]:
        return list(self.algorithm_configs_map.values())

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return EnsembleAlgorithm

    # These are static in other configs. Here they depend on the members.

    def on_policy(self) -> bool:  # type: ignore[override]
        return all(config.on_policy() for config in self._members)

    def supports_continuous_actions(self) -> bool:  # type: ignore[override]
        return all(config.supports_continuous_actions() for config in self._members)

    def supports_discrete_actions(self) -> bool:  # type: ignore[override]
        return all(config.supports_discrete_actions() for config in self._members)

    def has_independent_critic(self) -> bool:  # type: ignore[override]
        return any(config.has_independent_critic() for config in self._members)

    def has_centralized_critic(self) -> bool:  # type: ignore[override]
        return any(config.has_centralized_critic() for config in self._members)

    def prefers_continuous_actions(self, experiment: ExperimentConfig) -> bool:
        return any(config.prefers_continuous_actions(experiment) for config in self._members)

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Return the settings that all members recommend alike."""
        first, *others = (config.recommended_settings(experiment) for config in self._members)
        return dict(item for item in first.items() if all(item in own.items() for own in others))

    @classmethod
    def get_from_yaml(cls, path: PathLike | None = None) -> Self:
        """Raise `NotImplementedError`, since an ensemble has no YAML file."""
        raise NotImplementedError("Build an EnsembleAlgorithmConfig from its groups' configs.")
