"""Define the workloads, as Hydra overrides that this library and BenchMARL 1.5.2 share."""

_SMALL_NETWORKS = ["model.num_cells=[64,64]", "critic_model.num_cells=[64,64]"]


def make_size_overrides(envs: int, frames: int, epochs: int, minibatch: int) -> list[str]:
    """Return the overrides that set the sizes of an on-policy iteration."""
    return [
        f"experiment.on_policy_n_envs_per_worker={envs}",
        f"experiment.on_policy_collected_frames_per_batch={frames}",
        f"experiment.on_policy_n_minibatch_iters={epochs}",
        f"experiment.on_policy_minibatch_size={minibatch}",
    ]


_LATE = [
    "algorithm=mappo",
    *_SMALL_NETWORKS,
    *make_size_overrides(envs=500, frames=10_000, epochs=4, minibatch=2000),
]

WORKLOADS = {
    "late": [*_LATE, "task=vmas/own", "task.scenario=early_ends.EarlyEnds", "task.max_steps=100"],
    "default": ["algorithm=mappo", "task=vmas/balance"],
    "small": [
        "algorithm=ippo",
        "task=vmas/simple_spread",
        "experiment.prefer_continuous_actions=false",
        *_SMALL_NETWORKS,
        *make_size_overrides(envs=16, frames=2048, epochs=4, minibatch=512),
    ],
    "wide": [
        "algorithm=mappo",
        "task=vmas/navigation",
        *_SMALL_NETWORKS,
        *make_size_overrides(envs=600, frames=60_000, epochs=4, minibatch=4096),
    ],
    "sac": ["algorithm=masac", "task=vmas/balance"],
    "qmix": ["algorithm=qmix", "task=vmas/balance"],
    "recurrent": [
        "algorithm=mappo",
        "task=vmas/balance",
        "model=layers/gru",
        "model@critic_model=layers/gru",
        *make_size_overrides(envs=60, frames=6000, epochs=4, minibatch=400),
    ],
}

# Where upstream needs another command: the module that it runs, and its overrides.
UPSTREAM_COMMANDS = {
    "late": ("upstream_late", [*_LATE, "task=vmas/simple_spread", "task.max_steps=100"]),
}

# Each process times this many iterations after its warm-up. `wide` runs long enough for its
# episodes to stop ending together, which makes resets more expensive.
TIMED_ITERATIONS = {
    "late": 20,
    "default": 3,
    "small": 25,
    "wide": 18,
    "sac": 2,
    "qmix": 2,
    "recurrent": 3,
}
