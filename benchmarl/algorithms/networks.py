"""Actors and critics that several algorithms build alike."""

from __future__ import annotations

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.modules import IndependentNormal, MaskedCategorical, ProbabilisticActor, TanhNormal

from benchmarl.algorithms.common import Algorithm
from benchmarl.models import Model, ModelConfig
from benchmarl.models.common import output_has_agent_dim


def group_model(
    algorithm: Algorithm,
    group: str,
    config: ModelConfig,
    *,
    output: str,
    size: int,
    centralised: bool,
    share_params: bool,
) -> Model:
    """A model that writes `size` values for each agent under `(group, output)`.

    A centralised one reads the task's state, or else the whole group's observations. If it
    is also shared, it writes one set of values, under `output`.
    """
    n_agents = len(algorithm.group_map[group])
    reads_state = centralised and algorithm.state_spec is not None
    inputs = (
        algorithm.state_spec
        if reads_state
        else Composite({group: algorithm.observation_spec[group]})
    )
    assert inputs is not None
    outputs = Composite({output: Unbounded(size)})
    if output_has_agent_dim(share_params, centralised):
        outputs = Composite({group: outputs.expand(n_agents)})
    return config.get_model(
        input_spec=inputs.clone().to(algorithm.device),
        output_spec=outputs,
        agent_group=group,
        input_has_agent_dim=not reads_state,
        n_agents=n_agents,
        centralised=centralised,
        share_params=share_params,
        device=algorithm.device,
        action_spec=algorithm.action_spec,
    )


def stochastic_actor(
    algorithm: Algorithm,
    group: str,
    config: ModelConfig,
    *,
    continuous: bool,
    scale_mapping: str,
    use_tanh_normal: bool,
) -> ProbabilisticActor:
    """A categorical or Gaussian policy that writes `action` and `log_prob`."""
    spec = algorithm.action_spec[group, "action"].to(algorithm.device)
    network: nn.Module = group_model(
        algorithm,
        group,
        config,
        output="logits",
        size=2 * spec.shape[-1] if continuous else spec.space.n,
        centralised=False,
        share_params=algorithm.experiment_config.share_policy_params,
    )
    distribution: type
    bounds = {}
    if continuous:
        inputs = {"loc": (group, "loc"), "scale": (group, "scale")}
        split = NormalParamExtractor(scale_mapping=scale_mapping)
        network = TensorDictSequential(
            network, TensorDictModule(split, [(group, "logits")], list(inputs.values()))
        )
        distribution = TanhNormal if use_tanh_normal else IndependentNormal
        if use_tanh_normal:
            bounds = {"low": spec.space.low, "high": spec.space.high}
    elif algorithm.action_mask_spec is None:
        distribution, inputs = torch.distributions.Categorical, {"logits": (group, "logits")}
    else:
        distribution = MaskedCategorical
        inputs = {"logits": (group, "logits"), "mask": (group, "action_mask")}
    return ProbabilisticActor(
        network,
        spec=spec,
        in_keys=inputs,
        out_keys=[(group, "action")],
        distribution_class=distribution,
        distribution_kwargs=bounds,
        return_log_prob=True,
        log_prob_key=(group, "log_prob"),
    )


def value_critic(
    algorithm: Algorithm, group: str, *, centralised: bool, share_params: bool
) -> TensorDictModule:
    """Writes each agent's `state_value`."""
    model = group_model(
        algorithm,
        group,
        algorithm.critic_model_config,
        output="state_value",
        size=1,
        centralised=centralised,
        share_params=share_params,
    )
    if model.output_has_agent_dim:
        return model
    repeat = _ForEachAgent(model.n_agents)
    return TensorDictSequential(
        model, TensorDictModule(repeat, ["state_value"], [(group, "state_value")])
    )


class _ForEachAgent(nn.Module):
    def __init__(self, n_agents: int):
        super().__init__()
        self.n_agents = n_agents

    def forward(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-2).expand(*value.shape[:-1], self.n_agents, -1)
