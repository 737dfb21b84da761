"""MATD3 has twin critics, smoothed targets and a delayed actor."""

import torch

from benchmarl.algorithms import Matd3Config
from support.helpers import tiny
from support.loss_checks import (
    GAMMA,
    GROUP,
    close,
    prepare_loss,
    run_with_parameters,
    weighted_mean,
)
from support.tiers import parametrize_tiered


def test_matd3s_loss_equals_the_formula():
    _, loss, data, _ = prepare_loss(Matd3Config(target_noise=0.6))
    torch.manual_seed(0)
    losses = loss(data)
    torch.manual_seed(0)
    later = run_with_parameters(loss, "target_actor_network", data["next"])
    noise = (0.6 * torch.randn(12, 3, 2)).clamp(-0.5, 0.5)
    later[GROUP, "action"] = (later[GROUP, "action"] + noise).clamp(-1, 1)

    def value(name, data):
        return run_with_parameters(loss, f"{name}_network", data)[GROUP, "state_action_value"]

    worth = torch.minimum(value("target_value", later), value("target_twin", later))
    target = later[GROUP, "reward"] + GAMMA * worth * ~later[GROUP, "terminated"]
    close(
        losses["loss_value"],
        sum(weighted_mean((value(n, data) - target).square()) for n in ("value", "twin")),
    )
    close(
        losses["loss_actor"],
        -weighted_mean(value("value", run_with_parameters(loss, "actor_network", data))),
    )


@parametrize_tiered("compile", ["never", "always"], fast=["never"])
def test_matd3s_actor_moves_at_every_third_update(compile):
    run = tiny(
        "balance", Matd3Config(actor_interval=3), off_policy_n_optimizer_steps=7, compile=compile
    )
    run.run()
    steps = [next(iter(each.state.values()))["step"] for each in run.optimizers[GROUP].values()]
    assert steps == [28 // 3, 28]
