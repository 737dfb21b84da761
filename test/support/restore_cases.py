"""Settings that switch on every option with state of its own, for any algorithm and model."""

import dataclasses

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import VmasTask
from benchmarl.experiment import ExperimentConfig
from benchmarl.models import GruConfig, LstmConfig, MlpConfig, SequenceModelConfig
from support.helpers import TINY
from support.model_toys import SMALL_MODELS, seeing, small_gnn

TASKS = [task.name.lower() for task in VmasTask]
MODELS = {
    "mlp": (lambda: "balance", lambda: MlpConfig([8])),
    "gru": (lambda: "navigation", lambda: GruConfig(5, 2, dropout=0.1, mlp_num_cells=[8])),
    "lstm": (lambda: "simple_tag", lambda: LstmConfig(5, mlp_num_cells=[8])),
    **SMALL_MODELS,
    "sequence": (
        lambda: seeing("geometry"),
        lambda: SequenceModelConfig(
            [
                MlpConfig([8]),
                small_gnn(k_nearest=None, edge_radius=1.0),
                GruConfig(5, mlp_num_cells=[]),
            ],
            [4, 4],
        ),
    ),
}
STATEFUL = {
    "off_policy_use_prioritized_replay_buffer": True,
    "off_policy_init_random_frames": 30,
    "soft_target_update": False,
    "hard_target_update_frequency": 3,
    "lr_schedule": "cosine",
    "schedule_frames": 60,
    "normalize_observations": True,
    "normalize_rewards": True,
    "observe_last_action": True,
    "bootstrap_time_limit": True,
    "sequence_length": 4,
    "burn_in": 1,
}
# Whole episodes. The sizes in frames, which `tiny` sets, go back to their defaults.
WHOLE_EPISODES = {
    "episodes": {"enabled": True, "batch_size": 3, "buffer_size": 5},
    "on_policy_n_envs_per_worker": 4,
    "off_policy_n_envs_per_worker": 4,
    "off_policy_memory_size": 1000,
    **{
        name: getattr(ExperimentConfig, name)
        for name in TINY
        if name.endswith(("frames_per_batch", "batch_size"))
    },
}
OF_ALGORITHMS = {
    "normalize_values": True,
    "clip_value": 0.2,
    "entropy_coef": 0.1,
    "entropy_schedule": "linear",
    "double_q": True,
    "n_step": 2,
    "max_alpha": 1.0,
}


def stateful_settings(algorithm, model, variant):
    """Return arguments for `tiny`. Variant 1 is discrete, unshared, and keeps replay on disk.

    On-policy, variant 1 also has a target critic and standardized rewards.
    """
    config = algorithm_config_registry[algorithm]
    fields = {field.name for field in dataclasses.fields(config)}
    options = {
        **OF_ALGORITHMS,
        "gumbel_softmax": bool(variant),
        "share_param_critic": not variant,
        "coupled_discrete_values": model != "gru",
    }
    rewards = {}
    if config.on_policy() and not variant:  # The default targets, which are mostly GAE's.
        del options["n_step"]
    elif config.on_policy():
        rewards = {
            "rewards": {"standardize": "running", "team_sum": True},
            "normalize_rewards": False,
        }
    task, network = MODELS[model]
    # A counterfactual critic refuses a model that passes an agent its own action.
    needs_own_critic = algorithm in ("coma", "hasac") and network().joins_agents
    return {
        "task": task(),
        "algorithm": config(**{name: value for name, value in options.items() if name in fields}),
        "model": network(),
        "critic": MlpConfig([8]) if needs_own_critic else None,
        "prefer_continuous_actions": not variant,
        "share_policy_params": not variant,
        "buffer_device": "disk" if variant else "cpu",
        **STATEFUL,
        **rewards,
    }
