"""Networks and transitions that are small enough to work out a loss by hand."""

import torch
from torch import nn


@torch.no_grad()
def set_layers(network, *layers):
    """Give the linear layers of `network`, in order, these pairs of a weight and a bias."""
    linear = [module for module in network.modules() if isinstance(module, nn.Linear)]
    for module, (weight, bias) in zip(linear, layers, strict=True):
        module.weight.copy_(torch.tensor(weight))
        module.bias.copy_(torch.tensor(bias))


@torch.no_grad()
def copy_to_targets(loss, *names):
    """Give the target networks of these names the present weights."""
    for name in names:
        getattr(loss, f"target_{name}_params").data.update_(getattr(loss, f"{name}_params").data)


def make_transitions(run, *, action, reward, terminated):
    """Return the first collected steps with these actions, agents' rewards and terminations."""
    batch = run.collector.collect().reshape(-1)[: len(action)].clone()
    batch["agents", "action"] = torch.tensor(action)
    later, ends = batch["next"], torch.tensor(terminated).view(-1, 1)
    later.exclude("reward", ("agents", "done"), ("agents", "terminated"), inplace=True)
    later["agents", "reward"] = torch.tensor(reward).unsqueeze(-1)
    later["done"] = later["terminated"] = ends
    return run.algorithm.process_batch("agents", batch.unsqueeze(0))[0]
