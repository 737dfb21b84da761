"""Every algorithm learns the toy games: on one seed, and in the exhaustive tier on three."""

import pytest

from benchmarl.algorithms import (
    ComaConfig,
    IqlConfig,
    IsacConfig,
    MasacConfig,
    QmixConfig,
    VdnConfig,
    algorithm_config_registry,
)
from benchmarl.models import GruConfig, LstmConfig, MlpConfig
from support.helpers import LEARNERS
from support.tiers import parametrize_tiered
from support.toy_learning import gap_closed, greedy_return, seeds, start_game

ALGORITHMS = {
    **{name: algorithm_config_registry[name] for name in LEARNERS},
    # COMA's critic learns nothing of an action that the policy has stopped trying.
    "coma": lambda: ComaConfig(entropy_coef=0.3),
    "masac": lambda: MasacConfig(alpha_init=0.1),
    "isac": lambda: IsacConfig(alpha_init=0.1),
    "masac, decoupled": lambda: MasacConfig(alpha_init=0.1, coupled_discrete_values=False),
    "iql with options": lambda: IqlConfig(double_q=True, dueling=True, n_step=2),
    "qmix with options": lambda: QmixConfig(double_q=True, dueling=True, n_step=2),
}


OWN_SETTINGS = {
    # The others' learning rate of 0.01 is too high without PPO's clipping, and for a transformer.
    ("ia2c", "meeting"): {"lr": 0.003},
    ("maa2c", "meeting"): {"lr": 0.003},
    **{
        (name, game): {"lr": 0.001}
        for name in ("mat", "sable")
        for game in ("bandit", "masked", "meeting")
    },
    # COMA's actor learns only from its critic, which has to learn each action's value first.
    **{("coma", game): {"on_policy_n_minibatch_iters": 8} for game in ("bandit", "masked")},
    # MATD3 updates its actor only in every other step.
    ("matd3", "meeting"): {"off_policy_n_optimizer_steps": 40},
    # HASAC updates each of the two agents in every other step.
    ("hasac", "meeting"): {"off_policy_n_optimizer_steps": 40},
    # FACMAC's targets wait for a target actor too.
    ("facmac", "meeting"): {"off_policy_n_optimizer_steps": 40},
}


CASES = [
    (name, game)
    for name, make in ALGORITHMS.items()
    for game in ("bandit", "masked", "meeting")
    if (
        make().supports_continuous_actions() and "decoupled" not in name
        if game == "meeting"
        else make().supports_discrete_actions()
    )
]
# The fast tier has each loss once, and each kind of policy on each kind of game. IDDPG and MATD3,
# whose losses are checked against their formulas, are left to the slow tier.
ON_MASKED = {"ippo", "isac", "iql with options", "qmix with options"}
ON_MEETING = {"mappo", "masac", "maddpg"}


def is_in_fast_tier(case):
    name, game = case
    return game == (
        "masked" if name in ON_MASKED else "meeting" if name in ON_MEETING else "bandit"
    )


@seeds
@parametrize_tiered(("name", "game"), CASES, fast=is_in_fast_tier)
def test_an_algorithm_closes_the_gap(name, game, seed):
    iterations = {"bandit": 4, "masked": 7, "meeting": 20}[game]
    run = start_game(
        game, ALGORITHMS[name](), seed, gamma=0.5, **OWN_SETTINGS.get((name, game), {})
    )
    assert gap_closed(run, iterations) >= 0.95


@pytest.mark.slow
@seeds
@pytest.mark.parametrize(("algorithm", "expected"), [(QmixConfig, 8), (VdnConfig, 7)])
def test_only_qmix_solves_the_two_step_game(algorithm, expected, seed):
    always_random = {"exploration_eps_init": 1, "exploration_eps_end": 1}
    run = start_game("two_step", algorithm(), seed, **always_random)
    gap_closed(run, 15)
    assert greedy_return(run) == expected


@seeds
@parametrize_tiered("name", ["mappo", "qmix"], fast=["mappo"])
@parametrize_tiered("model", [GruConfig, LstmConfig, MlpConfig], fast=[GruConfig])
def test_only_a_recurrent_model_solves_the_memory_game(model, name, seed):
    config = MlpConfig([32]) if model is MlpConfig else model(16, mlp_num_cells=[])
    closed = gap_closed(start_game("memory", ALGORITHMS[name](), seed, config), 10)
    assert abs(closed) < 0.1 if model is MlpConfig else closed >= 0.95
