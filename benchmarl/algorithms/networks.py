"""Functions that build actors and critics from a model config, for any algorithm.

In all of them, `algorithm` supplies the task's specs and the device, and `group` names the agents.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    NormalParamExtractor,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from tensordict.utils import expand_right
from torch import Tensor
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.modules import IndependentNormal, MaskedCategorical, ProbabilisticActor, TanhNormal

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.components.factored_distribution import FactoredDistribution
from benchmarl.algorithms.components.fixed_actions import PartlyFixedNormal, has_fixed_components
from benchmarl.algorithms.components.gaussian import GaussianFactory
from benchmarl.algorithms.components.recurrent import wrap_if_recurrent
from benchmarl.errors import ConfigError
from benchmarl.models import Model, ModelConfig
from benchmarl.models.common import ExpandToAgents, output_has_agent_dim


def get_input_spec(
    algorithm: Algorithm, group: str, config: ModelConfig | None, *, centralised: bool
) -> Composite:
    """Return the spec of what a network of `group` reads from the task.

    A centralized network reads the global state, if the task has one and the model of `config`
    can do without an agent dimension. Any other network reads the group's observations.
    """
    takes_state = config is None or not config.of_group(group).needs_agent_dim
    if centralised and takes_state and algorithm.state_spec is not None:
        return algorithm.state_spec.clone()
    return Composite({group: algorithm.observation_spec[group].clone()})


def build_model(
    algorithm: Algorithm,
    group: str,
    config: ModelConfig,
    *,
    output: str,
    size: int,
    centralised: bool,
    share_params: bool,
    input_spec: Composite | None = None,
) -> Model:
    """Build one model for a group.

    Args:
        algorithm: The algorithm that the model is for.
        group: The name of the group.
        config: The model's config.
        output: The name of the output.
        size: The number of output features.
        centralised: Whether each output may depend on all agents' inputs.
        share_params: Whether the agents share one set of weights.
        input_spec: What the model reads. By default that is `get_input_spec`.

    Returns:
        A model that writes `(group, output)`, shaped [..., n_agents, size]. If it is both
        centralized and shared, it writes `output`, shaped [..., size].
    """
    n_agents = len(algorithm.group_map[group])
    if input_spec is None:
        input_spec = get_input_spec(algorithm, group, config, centralised=centralised)
    output_spec = Composite({output: Unbounded(size)})
    if output_has_agent_dim(share_params, centralised):
        output_spec = Composite({group: output_spec.expand(n_agents)})
    return config.get_model(
        input_spec=input_spec.clone().to(algorithm.device),
        output_spec=output_spec,
        agent_group=group,
        input_has_agent_dim=group in input_spec,
        n_agents=n_agents,
        centralised=centralised,
        share_params=share_params,
        device=algorithm.device,
        action_spec=algorithm.action_spec,
    )


def build_actor_network(
    algorithm: Algorithm, group: str, config: ModelConfig, *, output: str, size: int
) -> TensorDictModuleBase:
    """Build the network of a decentralized actor.

    Returns:
        A module that maps each agent's own observation to `(group, output)`, shaped
        [..., n_agents, size]. `experiment.share_policy_params` says whether weights are shared.
    """
    shared = algorithm.experiment_config.share_policy_params
    model = build_model(
        algorithm, group, config, output=output, size=size, centralised=False, share_params=shared
    )
    return wrap_if_recurrent(model, config.of_group(group))


def build_stochastic_actor(
    algorithm: Algorithm,
    group: str,
    config: ModelConfig,
    *,
    continuous: bool,
    scale_mapping: str = "biased_softplus_1.0",
    use_tanh_normal: bool = True,
) -> ProbabilisticActor:
    """Build a categorical, Gaussian or factored policy, as the group's action spec requires.

    Args:
        algorithm: The algorithm that the actor is for.
        group: The name of the group.
        config: The config of the actor's model.
        continuous: Whether an action is a vector, and not an index.
        scale_mapping: The function that makes a standard deviation positive.
        use_tanh_normal: Whether tanh squashes a Gaussian into the action's bounds, if it has any.

    Returns:
        An actor that writes `(group, "action")`, and `(group, "log_prob")` shaped [..., n_agents].
    """
    spec = algorithm.action_spec[group, "action"].to(algorithm.device)
    choices = algorithm.experiment.action_choices.get(group, [])
    size = sum(choices) + 2 * (spec.shape[-1] - len(choices)) if continuous else spec.space.n
    network = build_actor_network(algorithm, group, config, output="logits", size=size)
    squash = use_tanh_normal and isinstance(spec, Bounded)
    distribution: type
    keywords: dict[str, Any] = {}
    in_keys = {"logits": (group, "logits")}
    if choices:  # The action begins with several discrete parts.
        gaussian = GaussianFactory(scale_mapping, spec, squash=squash, first=len(choices))
        distribution, keywords = FactoredDistribution, {"choices": choices, "continuous": gaussian}
        if algorithm.has_action_mask(group):
            in_keys["mask"] = group, "action_mask"
    elif continuous:
        in_keys = {"loc": (group, "loc"), "scale": (group, "scale")}
        split = NormalParamExtractor(scale_mapping=scale_mapping)
        network = TensorDictSequential(
            network, TensorDictModule(split, [(group, "logits")], list(in_keys.values()))
        )
        distribution = TanhNormal if squash else IndependentNormal
        if has_fixed_components(spec):
            distribution, keywords = PartlyFixedNormal, {"squash": squash}
        if distribution is not IndependentNormal:
            keywords |= {"low": spec.space.low, "high": spec.space.high}
    elif algorithm.has_action_mask(group):
        # A masked logit is not minus infinity, which SAC would multiply by a probability of 0.
        distribution, keywords = MaskedCategorical, {"neg_inf": -1e9}
        in_keys["mask"] = group, "action_mask"
    else:
        distribution = torch.distributions.Categorical
    return ProbabilisticActor(
        network,
        spec=spec,
        in_keys=in_keys,
        out_keys=[(group, "action")],
        distribution_class=distribution,
        distribution_kwargs=keywords,
        return_log_prob=True,
        log_prob_key=(group, "log_prob"),
    )


def build_critic(
    algorithm: Algorithm,
    group: str,
    *,
    output: str,
    centralised: bool,
    share_params: bool,
    size: int = 1,
    reads_actions: bool = False,
    value_per_agent: bool = False,
    input_spec: Composite | None = None,
    preprocess: TensorDictModuleBase | None = None,
) -> TensorDictModuleBase:
    """Build a critic from the algorithm's `critic_model_config`.

    Args:
        algorithm: The algorithm that the critic is for.
        group: The name of the group.
        output: The name of the output.
        centralised: Whether the critic sees the global state or the whole group.
        share_params: Whether the agents share one critic.
        size: The number of values for each agent.
        reads_actions: Whether the critic also reads the group's actions.
        value_per_agent: Whether a shared centralized critic has outputs for each agent. If not,
            all agents get the same values.
        input_spec: What the model reads. By default that is `get_input_spec`, and any actions.
        preprocess: A module that runs first, and computes entries of `input_spec`.

    Returns:
        A module that writes `(group, output)`, shaped [..., n_agents, size].
    """
    config, n_agents = algorithm.critic_model_config, len(algorithm.group_map[group])
    modules = []
    if reads_actions and algorithm.is_intermittent(group):
        action = group, "action"
        modules.append(TensorDictModule(_zero_absent_actions, [action, (group, "mask")], [action]))
    if preprocess is not None:
        modules.append(preprocess)
    if input_spec is None:
        input_spec = get_input_spec(algorithm, group, config, centralised=centralised)
        if reads_actions and group in input_spec:
            input_spec[group, "action"] = algorithm.action_spec[group, "action"].clone()
        elif reads_actions:  # The state has no agent dimension, so neither may the actions.
            actions = Composite({group: algorithm.action_spec[group].clone()})
            modules.append(FlattenInputs(actions, "global_action"))
            input_spec.update(modules[-1].spec)
    has_one_output = not output_has_agent_dim(share_params, centralised)
    modules.append(
        build_model(
            algorithm,
            group,
            config,
            output=output,
            size=size * n_agents if has_one_output and value_per_agent else size,
            centralised=centralised,
            share_params=share_params,
            input_spec=input_spec,
        )
    )
    if has_one_output:
        expand = ExpandToAgents(n_agents, size)
        modules.append(TensorDictModule(expand, [output], [(group, output)]))
    network = modules[0] if len(modules) == 1 else TensorDictSequential(*modules)
    return wrap_if_recurrent(network, config.of_group(group), reads_actions=reads_actions)


def build_value_critic(algorithm: Algorithm, group: str, **options: Any) -> TensorDictModuleBase:
    """Build V(s), which writes `(group, "state_value")`, shaped [..., n_agents, 1].

    `options` are those of `build_critic`, of which `centralised` and `share_params` are required.
    """
    return build_critic(algorithm, group, output="state_value", **options)


def build_continuous_q_critic(
    algorithm: Algorithm, group: str, **options: Any
) -> TensorDictModuleBase:
    """Build Q(s, a), which writes `(group, "state_action_value")`, shaped [..., n_agents, 1].

    `options` are those of `build_critic`, of which `centralised` and `share_params` are required.
    """
    options |= {"output": "state_action_value", "reads_actions": True}
    return build_critic(algorithm, group, **options)


def build_discrete_q_critic(
    algorithm: Algorithm, group: str, **options: Any
) -> TensorDictModuleBase:
    """Build Q(s, .), which writes `(group, "action_value")`, shaped [..., n_agents, n_actions].

    `options` are those of `build_critic`, of which `centralised` and `share_params` are required.
    """
    n_actions = algorithm.action_spec[group, "action"].space.n
    options |= {"output": "action_value", "size": n_actions, "value_per_agent": True}
    return build_critic(algorithm, group, **options)


def build_counterfactual_critic(
    algorithm: Algorithm, group: str, *, share_params: bool
) -> TensorDictModuleBase:
    """Build a critic of each agent's actions, given its observation, the state and the others'.

    It writes `(group, "action_value")`, shaped [..., n_agents, n_actions].

    Raises:
        ConfigError: If the critic's model passes information between the agents.
    """
    if algorithm.critic_model_config.of_group(group).joins_agents:
        raise ConfigError(
            f"{type(algorithm).__name__}'s critic must not tell an agent its own action, but the "
            f"critic_model of {group} would pass it on from the others. Use critic_model="
            "layers/mlp, or in Python critic_model_config=MlpConfig(). It reads the whole state."
        )
    context = _StateAndOtherActions(algorithm, group)
    input_spec = get_input_spec(algorithm, group, None, centralised=False)
    shape = len(algorithm.group_map[group]), context.size
    input_spec[group, "others"] = Unbounded(shape, device=input_spec[group].device)
    return build_discrete_q_critic(
        algorithm,
        group,
        centralised=False,
        share_params=share_params,
        reads_actions=True,
        preprocess=context,
        input_spec=input_spec,
    )


class FlattenInputs(TensorDictModuleBase):
    """Concatenates all leaves of a spec, across agents too, into one vector.

    Args:
        input_spec: The leaves to read.
        out_key: The key to write the vector under.

    Attributes:
        size: The length of the vector.
        spec: The spec of the output.
    """

    def __init__(self, input_spec: Composite, out_key: NestedKey):
        super().__init__()
        self.in_keys, self.out_keys = list(input_spec.keys(True, True)), [out_key]
        self.size = sum(spec.shape.numel() for spec in input_spec.values(True, True))
        self.spec = Composite({out_key: Unbounded(self.size)})

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        parts = [tensordict[key].reshape(*tensordict.shape, -1) for key in self.in_keys]
        return tensordict.set(self.out_keys[0], torch.cat(parts, -1).to(torch.get_default_dtype()))


class _StateAndOtherActions(TensorDictModuleBase):
    """Gives each agent the state (or all observations) and the others' one-hot actions."""

    def __init__(self, algorithm: Algorithm, group: str):
        super().__init__()
        state_spec = get_input_spec(algorithm, group, None, centralised=True)
        self.joined = FlattenInputs(state_spec, "joined")
        self.in_keys = [*self.joined.in_keys, (group, "action")]
        self.out_keys = [(group, "others")]
        self.n_actions = algorithm.action_spec[group, "action"].space.n
        self.size = self.joined.size + len(algorithm.group_map[group]) * self.n_actions

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict[self.in_keys[-1]]
        n_agents, device = actions.shape[-1], actions.device
        one_hot = actions.unsqueeze(-1) == torch.arange(self.n_actions, device=device)
        is_other = ~torch.eye(n_agents, dtype=torch.bool, device=device).unsqueeze(-1)
        other_actions = (one_hot.unsqueeze(-3) & is_other).flatten(-2)
        state = self.joined(tensordict.copy())["joined"].unsqueeze(-2).expand(*actions.shape, -1)
        return tensordict.set(self.out_keys[0], torch.cat([state, other_actions], dim=-1))


def _zero_absent_actions(actions: Tensor, present: Tensor) -> Tensor:
    """Hide the actions of absent agents from the critic, since they were never taken."""
    return actions * expand_right(present, actions.shape)
