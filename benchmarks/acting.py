"""Time `Policy.act` on one observation, beside its bare network.

    python benchmarks/acting.py

The bare network is the policy's own layers, called on a ready tensor without gradients.
"""

import functools
import statistics
import tempfile
import timeit
from collections.abc import Callable

import torch
from timing import print_row

from benchmarl import load_policy
from benchmarl.algorithms import MappoConfig, QmixConfig
from benchmarl.environments import PettingZooTask, VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig
from benchmarl.policies import Policy

ROUNDS, CALLS = 40, 200
CASES = {
    "MAPPO, MLP": (VmasTask.BALANCE, MappoConfig(), MlpConfig(), {}),
    "QMIX, MLP": (VmasTask.BALANCE, QmixConfig(), MlpConfig(), {}),
    "MAPPO, MLP, normalised": (
        VmasTask.BALANCE,
        MappoConfig(),
        MlpConfig(),
        {"normalize_observations": True},
    ),
    "MAPPO, GRU": (VmasTask.BALANCE, MappoConfig(), GruConfig(), {}),
    "MAPPO, MLP, by agent on PettingZoo": (
        PettingZooTask.SIMPLE_SPREAD,
        MappoConfig(),
        MlpConfig(),
        {},
    ),
}


def bare_network(policy: Policy, seen: torch.Tensor) -> Callable[[], object]:
    (actor,) = policy.actors.values()
    model = next(module for module in actor.modules() if hasattr(module, "mlp"))
    head = torch.nn.Sequential(*model.mlp.networks[0])
    if not hasattr(model, "rnn"):
        return lambda: head(seen)
    (cell,) = model.rnn.networks[0].cells
    state = torch.zeros(len(seen), cell.hidden_size)
    return lambda: head(cell(seen, state))


def microseconds(function: Callable[[], object]) -> float:
    return timeit.timeit(function, number=CALLS) / CALLS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    print_row("Policy", "Bare, µs", "act, µs", "More, µs: median (quartiles)", is_header=True)
    for name, (task, algorithm, model, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = ExperimentConfig(save_folder=folder, evaluation=False, **settings)
            run = Experiment(task.get_from_yaml(), algorithm, model, 0, config)
            policy = load_policy(run.save_checkpoint())
            run.close()
        ((group, actor),) = policy.actors.items()
        seen = torch.randn(actor.inputs[0].shape)
        given = {group: seen.numpy()}
        if "by agent" in name:
            given = dict(zip(actor.agents, seen.numpy(), strict=True))
        act, bare = functools.partial(policy.act, given), bare_network(policy, seen)
        act()  # It traces.
        pairs = []
        for _ in range(ROUNDS):
            with torch.no_grad():
                alone = microseconds(bare)
            pairs.append((alone, microseconds(act)))
        low, median, high = statistics.quantiles([whole - alone for alone, whole in pairs])
        medians = (f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True))
        print_row(name, *medians, f"{median:.0f} ({low:.0f} to {high:.0f})")


if __name__ == "__main__":
    main()
