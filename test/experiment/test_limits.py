"""A size that exceeds a limit or the memory gives a one-line error that names the field."""

import dataclasses
import re
from pathlib import Path

import pytest
from torch import nn

import benchmarl
from benchmarl.algorithms import (
    EnsembleAlgorithmConfig,
    IppoConfig,
    MasacConfig,
    MatConfig,
    QmixConfig,
    RainbowConfig,
)
from benchmarl.cli import commands
from benchmarl.configuration import limits
from benchmarl.data.replay import free_memory
from benchmarl.environments import from_pettingzoo, from_vmas, task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig
from benchmarl.models import (
    CommunicationConfig,
    EnsembleModelConfig,
    GruConfig,
    MlpConfig,
    SequenceModelConfig,
    TransformerConfig,
)
from benchmarl.models.mlp import Mlp
from support.env_toys import Toy
from support.helpers import ROOT, TINY_COMMAND, tiny, trained
from support.toys import DoorsTask, Reach

HUGE = 10**7


@pytest.fixture
def one_gigabyte(monkeypatch):
    monkeypatch.setattr(free_memory, "_get_host_memory", lambda: 10**9)


def refusal(task="games/bandit", algorithm="ippo", **settings):
    with pytest.raises(ConfigError) as caught:
        tiny(task, algorithm, **settings)
    assert "\n" not in str(caught.value)
    assert not any(Path().iterdir())
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("vmas/navigation", "n_agents"),
        ("vmas/football", "n_red_agents"),
        ("vmas/simple_tag", "num_adversaries"),
        ("vmas/discovery", "n_targets"),
        ("games/bandit", "n_arms"),
        ("pettingzoo/simple_spread", "N"),
        ("pettingzoo/multiwalker", "n_walkers"),
        ("lbf/foraging_8x8_2p_2f_coop", "players"),
        ("magent/adversarial_pursuit", "map_size"),
    ],
)
def test_a_tasks_count_past_the_limit_is_named(name, field):
    task = task_config_registry[name].get_from_yaml()
    assert refusal(task, task_config={field: HUGE}).startswith(f"task.{field} is 10,000,000, but")


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"model": MlpConfig([8, HUGE])}, "model.num_cells is"),
        ({"model": MlpConfig([8] * 5000)}, "The length of model.num_cells is"),
        ({"critic": MlpConfig([HUGE])}, "critic_model.num_cells is"),
        ({"model": GruConfig(n_layers=HUGE)}, "model.n_layers is"),
        ({"model": TransformerConfig(hidden_size=HUGE)}, "model.hidden_size is"),
        ({"model": CommunicationConfig(n_rounds=HUGE)}, "model.n_rounds is"),
        ({"model": SequenceModelConfig([MlpConfig()] * 2, [HUGE])}, "model.intermediate_sizes"),
        (
            {"model": SequenceModelConfig([MlpConfig(), GruConfig(HUGE)], [4])},
            "model.layers.l2.hidden_size is",
        ),
        (
            {"model": EnsembleModelConfig({"agents": MlpConfig([HUGE])})},
            "model.model_configs_map.agents.num_cells is",
        ),
        ({"algorithm": QmixConfig(mixing_embed_dim=HUGE)}, "algorithm.mixing_embed_dim is"),
        ({"algorithm": MasacConfig(num_qvalue_nets=HUGE)}, "algorithm.num_qvalue_nets is"),
        ({"algorithm": RainbowConfig(n_atoms=HUGE)}, "algorithm.n_atoms is"),
        (
            {"algorithm": EnsembleAlgorithmConfig({"agents": MatConfig(n_blocks=HUGE)})},
            "algorithm.algorithm_configs_map.agents.n_blocks is",
        ),
        (
            {"algorithm": "qmix", "group_overrides": {"agents": {"mixing_embed_dim": HUGE}}},
            "experiment.group_overrides.agents.mixing_embed_dim is",
        ),
        (
            {"group_overrides": {"agents": {"on_policy_minibatch_size": 10**12}}},
            "experiment.group_overrides.agents.on_policy_minibatch_size is",
        ),
        (
            {"algorithm": "iql", "off_policy_train_batch_size": 10**12},
            "experiment.off_policy_train_batch_size is",
        ),
        ({"on_policy_n_envs_per_worker": HUGE}, "experiment.on_policy_n_envs_per_worker is"),
        ({"evaluation_episodes": 10**10}, "experiment.evaluation_episodes is"),
        (
            {"evaluation_task_overrides": {"n_agents": HUGE}},
            "With experiment.evaluation_task_overrides: task.n_agents is",
        ),
        ({"task": DoorsTask(), "evaluation_episodes": 10**5}, "experiment.evaluation_episodes is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_size_past_its_limit_is_named(settings, field):
    assert refusal(**settings).startswith(field)


class Square(Mlp):
    def __init__(self, side, **kwargs):
        super().__init__(**kwargs)
        self.square = nn.Linear(side, side)


@dataclasses.dataclass
class SquareConfig(MlpConfig):
    side: int = 4

    @staticmethod
    def associated_class():
        return Square


@pytest.mark.usefixtures("one_gigabyte")
@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"model": MlpConfig([20_000] * 2), "critic": MlpConfig([8])}, "model.num_cells"),
        ({"critic": MlpConfig([20_000] * 2)}, "critic_model.num_cells"),
        ({"model": MlpConfig([512] * 900)}, "the length of model.num_cells"),
        ({"model": SquareConfig([8], side=10_000)}, "model.side"),
        ({"model": SquareConfig([8], side=10**10)}, "model.side"),
        ({"task_config": {"n_agents": 3_000}}, "task.n_agents"),
        (
            {"task_config": {"n_agents": 900}, "share_policy_params": False, "model": GruConfig()},
            "task.n_agents",
        ),
        (
            {"algorithm": "iql", "off_policy_train_batch_size": 10**8},
            "experiment.off_policy_train_batch_size",
        ),
        (
            {"task": "balance", "on_policy_n_envs_per_worker": 10**6},
            "experiment.on_policy_n_envs_per_worker",
        ),
        ({"evaluation_episodes": 10**6, "model": MlpConfig()}, "experiment.evaluation_episodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_memory_cannot_hold_is_blamed_on_the_unusual_field(settings, field):
    assert refusal(**settings).endswith(f" Lower {field}.")


def test_a_users_field_for_agents_may_have_any_name(monkeypatch):
    class Swarm(Reach):
        def make_world(self, batch_dim, device, robots, n_samples):
            return super().make_world(batch_dim, device, robots)

    monkeypatch.setattr(limits, "MAX_AGENTS", 50)
    assert refusal(from_vmas(Swarm, 4, robots=HUGE, n_samples=9)).endswith("Lower task.robots.")
    tiny(from_vmas(Swarm, 4, robots=2, n_samples=HUGE)).close()


def test_a_users_simulator_is_refused_before_it_is_built():
    with pytest.raises(ConfigError, match=r"task\.n_agents is"):
        from_pettingzoo(lambda n_agents: Toy(), n_agents=HUGE)


def test_large_real_sizes_are_within_the_limits():
    config = ExperimentConfig(
        on_policy_n_envs_per_worker=65_536, on_policy_minibatch_size=2**22, evaluation_episodes=8192
    )
    model = MlpConfig([4096] * 64)
    for name, member in task_config_registry.items():
        task = member.get_from_yaml()
        if name in ("vmas/navigation", "magent/adversarial_pursuit"):
            task.config |= {"n_agents": 1_000, "map_size": 400}
        limits.check_sizes(task, IppoConfig(), model, model, config)
    assert limits.MAX_ENVS > 65_536


def test_commands_and_checkpoints_are_refused_too(capsys):
    folder = trained("games/bandit", "ippo", max_n_iters=1).folder_name
    with pytest.raises(ConfigError, match=r"experiment\.evaluation_episodes is"):
        benchmarl.evaluate_checkpoint(folder, 10**10)
    with pytest.raises(ConfigError, match=r"task\.n_agents is"):
        benchmarl.evaluate_checkpoint(folder, task_overrides={"n_agents": HUGE})
    for command, field in (
        (["run", *TINY_COMMAND, "task.n_agents=1e6"], "task.n_agents"),
        (["run", "-m", *TINY_COMMAND, "seed=range(0,1000000000)"], "seed"),
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            commands.main(command)
        assert f"{field} " in f"{caught.value} {capsys.readouterr().err}"


def test_the_docs_state_each_limit():
    stated = set(re.findall(r"\| ([\d,]+) \|", (ROOT / "docs/limits.md").read_text()))
    assert stated == {f"{value:,}" for name, value in vars(limits).items() if name[:4] == "MAX_"}
