"""Build an algorithm and its policies. This needs the task's specs, but no simulator."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torchrl.data import Composite, Unbounded

from benchmarl.algorithms import (
    Algorithm,
    AlgorithmConfig,
    EnsembleAlgorithm,
    EnsembleAlgorithmConfig,
)
from benchmarl.algorithms.common import ExperimentView
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.environments.transforms import AgentId, LastAction, ObservationAugmentation
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.policies.action_types import check_action_types
from benchmarl.policies.actor import Actor
from benchmarl.policies.normalization import NormalizedPolicy, ObservationNormalizer
from benchmarl.policies.opponent_policies import NoPolicy
from benchmarl.policies.specs import TaskSpecs


@dataclasses.dataclass(frozen=True)
class PolicyInputs:
    """What policies read: the task's observations, their augmentations, and hidden states."""

    specs: TaskSpecs
    config: ExperimentConfig
    model_config: ModelConfig
    algorithm_config: AlgorithmConfig

    def make_augmentations(self) -> list[ObservationAugmentation]:
        """Return new transforms that add agent ids and last actions, where the config asks."""
        specs, augmentations = self.specs, list[ObservationAugmentation]()
        for group, agents in specs.group_map.items():
            config = self.config.of_group(group)
            if config.observe_agent_id:
                augmentations.append(AgentId(group, len(agents)))
            if config.observe_last_action:
                spec = specs.action_spec[group, "action"]
                is_intermittent = group in specs.intermittent_groups
                augmentations.append(LastAction(group, spec, is_intermittent=is_intermittent))
        return augmentations

    def make_observation_spec(self) -> Composite:
        """Return the task's observation spec, with an entry for each augmentation."""
        spec = self.specs.observation_spec
        if augmentations := self.make_augmentations():
            spec = spec.clone()
            for augmentation in augmentations:
                spec[augmentation.key] = Unbounded(augmentation.shape, device=spec.device)
        return spec

    def get_public_specs(self) -> dict[str, Any]:
        """Return the specs that an algorithm reads from its experiment, by attribute name."""
        specs = {name: value for name, value in vars(self.specs).items() if name != "spaces"}
        return specs | {"observation_spec": self.make_observation_spec()}

    def make_hidden_state_specs(self, groups: Collection[str]) -> dict[str, Composite]:
        """Return the spec of each group's hidden state, which is empty without recurrence."""
        return {
            group: self._make_hidden_state_spec(group, len(agents))
            for group, agents in self.specs.group_map.items()
            if group in groups
        }

    def _make_hidden_state_spec(self, group: str, n_agents: int) -> Composite:
        algorithm = self.algorithm_config
        if isinstance(algorithm, EnsembleAlgorithmConfig):  # Building it reports a missing group.
            algorithm = algorithm.algorithm_configs_map.get(group, algorithm)
        own = self.config.algorithm_of_group(group, algorithm).get_policy_state_spec(n_agents)
        spec = self.model_config.of_group(group).get_model_state_spec().expand(n_agents)
        return spec.update(own.expand(n_agents))


@dataclasses.dataclass(frozen=True)
class RunPolicies:
    """The policies that an algorithm has built for acting, with exploration.

    Attributes:
        algorithm: The algorithm that built them.
        inputs: What they read.
        joint: One module that acts for all groups.
        by_group: The policy of each group that no opponent plays. They are parts of `joint`.
        normalizers: The observation normalizer of each group that has one.
    """

    algorithm: Algorithm
    inputs: PolicyInputs
    joint: TensorDictModuleBase
    by_group: dict[str, TensorDictModuleBase]
    normalizers: dict[str, ObservationNormalizer]

    @property
    def learns_from_cost(self) -> bool:
        """Whether the algorithm of any group has `needs_cost`."""
        return any(self.algorithm.of_group(group).needs_cost for group in self.by_group)

    def build_actor(self, group: str) -> Actor:
        """Return a group's policy as a function of tensors, which shares these weights."""
        module, joint = self.by_group[group], self.joint
        steps = [step for step in getattr(joint, "module", ()) if not isinstance(step, NoPolicy)]
        if steps != list(self.by_group.values()):  # The algorithm adds modules of its own.
            others = {policy for name, policy in self.by_group.items() if name != group}
            if {*others, module} <= set(steps):
                module = type(joint)(*(step for step in steps if step not in others))
            else:
                module = joint
        hidden_state = self.inputs.make_hidden_state_specs([group])[group]
        augmentations = self.inputs.make_augmentations()
        return Actor(group, module, self.inputs.specs, augmentations, hidden_state)


def build_algorithm(experiment: ExperimentView) -> Algorithm:
    """Build the algorithm. With `group_overrides`, it is an ensemble of one for each group."""
    config = experiment.algorithm_config
    is_ensemble = issubclass(config.associated_class(), EnsembleAlgorithm)
    if experiment.config.group_overrides and not is_ensemble:
        return EnsembleAlgorithm(dict.fromkeys(experiment.group_map, config), experiment)
    return config.get_algorithm(experiment)


def build_policies(
    algorithm: Algorithm, inputs: PolicyInputs, groups: Collection[str]
) -> RunPolicies:
    """Have `algorithm` build a policy for each of `groups`. Opponents play the other groups."""
    check_action_types(algorithm, inputs.specs, groups)
    for group in inputs.specs.group_map.keys() - set(groups):
        algorithm.of_group(group).set_group_policy(group, NoPolicy())
    joint = algorithm.get_policy_for_collection()
    by_group = {group: algorithm.get_group_policy(group) for group in groups}

    normalizers = {}
    for group, policy in by_group.items():
        member = algorithm.of_group(group)
        if member.experiment_config.normalize_observations:
            normalizers[group] = ObservationNormalizer(group, member)
            by_group[group] = NormalizedPolicy(policy, normalizers[group])
            member.set_group_policy(group, by_group[group])
    if normalizers:
        joint = algorithm.get_policy_for_collection()
        if not {by_group[group] for group in normalizers} <= set(joint.modules()):
            raise ConfigError(
                "With experiment.normalize_observations, an algorithm's "
                "get_policy_for_collection must build on super()'s, or on get_group_policy."
            )
    return RunPolicies(algorithm, inputs, joint, by_group, normalizers)
