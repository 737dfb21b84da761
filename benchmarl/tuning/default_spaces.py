"""The default search space of each family of algorithms. A subclass belongs to its base's family.

Nearly all ranges are real-valued. Trials that differ only in those can train in one group.
"""

from __future__ import annotations

from benchmarl.algorithms import ComaConfig, MappoLagrangianConfig, PqnVdnConfig
from benchmarl.algorithms.a2c import A2cConfig
from benchmarl.algorithms.bc import BcConfig
from benchmarl.algorithms.ddpg import DdpgConfig
from benchmarl.algorithms.ppo import PpoConfig
from benchmarl.algorithms.q import QConfig
from benchmarl.algorithms.sac import SacConfig
from benchmarl.experiment.dotted_fields import Configs

_LEARNING_RATE = {"experiment.lr": "tag(log,interval(1e-4,1e-2))"}
_SHARED = _LEARNING_RATE | {"experiment.gamma": "interval(0.9,0.995)"}
_ENTROPY = {"algorithm.entropy_coef": "tag(log,interval(1e-4,5e-2))"}
_LAMBDA = {"algorithm.lmbda": "interval(0.7,1)"}
_TARGETS = {"experiment.polyak_tau": "tag(log,interval(2e-3,1e-1))"}
_EPSILON = {"experiment.exploration_eps_end": "tag(log,interval(1e-2,2e-1))"}
_EPOCHS = {"experiment.on_policy_n_minibatch_iters": "choice(4,8,16)"}
_PPO = _SHARED | _ENTROPY | _LAMBDA | _EPOCHS | {"algorithm.clip_epsilon": "interval(0.1,0.4)"}
_MULTIPLIER = {
    "algorithm.multiplier_lr": "tag(log,interval(0.02,0.5))",
    "algorithm.multiplier_gain": "tag(log,interval(0.25,4))",
}

_FAMILIES: dict[type, dict[str, str]] = {
    PpoConfig: _PPO,
    MappoLagrangianConfig: _PPO | _MULTIPLIER,
    A2cConfig: _SHARED | _ENTROPY | _LAMBDA,
    ComaConfig: _SHARED | _ENTROPY | _TARGETS,
    PqnVdnConfig: _SHARED | _EPSILON | _LAMBDA,
    QConfig: _SHARED | _TARGETS | _EPSILON | {"algorithm.n_step": "choice(1,3,5)"},
    SacConfig: _SHARED | _TARGETS | {"algorithm.alpha_init": "tag(log,interval(3e-3,1))"},
    DdpgConfig: _SHARED | _TARGETS | {"experiment.exploration_eps_end": "interval(0.01,0.5)"},
    BcConfig: _LEARNING_RATE,
}


def get_default_ranges(configs: Configs) -> dict[str, str]:
    """Return the default ranges for a run's algorithm, without those that would have no effect.

    An algorithm of no family, such as an ensemble, gets the learning rate and the discount.
    """
    algorithm, experiment = configs.algorithm, configs.experiment
    family = next((cls for cls in type(algorithm).__mro__ if cls in _FAMILIES), None)
    unused = {
        "experiment.polyak_tau": not experiment.soft_target_update,
        "algorithm.lmbda": getattr(algorithm, "n_step", None) is not None,
    }
    ranges = _SHARED if family is None else _FAMILIES[family]
    return {key: text for key, text in ranges.items() if not unused.get(key)}
