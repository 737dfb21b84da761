"""Runs that use a GPU. Without one, they run on the simulated GPU, in a process of their own."""

import collections
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import benchmarl
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.benchmark import Benchmark
from benchmarl.callbacks import Callback
from benchmarl.compilation.backends.cuda.routine import CudaRoutine, RoutineMaker
from benchmarl.compilation.backends.selection import select_backend
from benchmarl.compilation.runtime.program import Program
from benchmarl.compilation.trace.tracer import trace
from benchmarl.environments import from_functional, from_pettingzoo, task_config_registry
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig, TransformerConfig
from benchmarl.rng import CpuRngs, swap_rng
from benchmarl.rollout import episode_metrics
from support.env_toys import ComeAndGo
from support.extension_toys import Surprise, extend
from support.functional_toys import Duel, Glide, Walk
from support.helpers import (
    LEARNERS,
    ROOT,
    TINY,
    assert_differ,
    assert_same,
    outcome,
    python,
    tiny,
    trained,
    weights,
)
from support.restore_cases import MODELS, TASKS, WHOLE_EPISODES, stateful_settings
from support.restoring import check_split_equals_straight, train_and_restore
from support.simulated_gpu import (
    IS_SIMULATED,
    count_waits,
    needs_gpu,
    needs_simulated_gpu,
    run_tests_on_simulated_gpu,
)
from support.sweeps import InProcessPool
from support.toys import Countdown, DoorsTask, Reach, ScenarioTask

from .conftest import compile_only

# The package's own operations all have deterministic kernels.
pytestmark = pytest.mark.filterwarnings("error:.*does not have a deterministic implementation")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
# A real GPU runs these cases by default, and the simulated one in the exhaustive tier.
costly = [exhaustive] if IS_SIMULATED else []

GPU = {"sampling_device": "cuda", "train_device": "cuda", "buffer_device": "cuda"}
EAGER_GPU = GPU | {"compile": "never"}
CPU = dict.fromkeys(GPU, "cpu")
BOTH_WAYS = pytest.mark.parametrize("compile", ["never", "always"])


@pytest.mark.parametrize(
    "tier",
    [pytest.param("not exhaustive", marks=slow), pytest.param("exhaustive", marks=exhaustive)],
)
def test_this_file_passes_on_the_simulated_gpu(tier):
    run_tests_on_simulated_gpu(__file__, "-m", tier)


def new_process(*arguments, **options):
    """Run Python without forking a process that has already looked for a real GPU."""
    return python(*arguments, cold=not IS_SIMULATED, **options)


def short(name, **config):
    task = task_config_registry[name].get_from_yaml()
    task.config.update(config)
    return task


def small_gru():
    return GruConfig(4, mlp_num_cells=[4])


def check_restores(**arguments):
    """Check that a run that is resumed halfway ends like one that is not, and return that one."""
    return check_split_equals_straight({"run": arguments})["run"]


# Every part of a run works on a GPU, and restores exactly there.


@needs_gpu
@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_restores(algorithm):
    is_discrete = algorithm_config_registry[algorithm].supports_discrete_actions()
    task = "games/memory" if is_discrete else "games/meeting"
    run = check_restores(task=task, algorithm=algorithm, **EAGER_GPU)
    assert all(weight.is_cuda for group in weights(run).values() for weight in group)


# Each model once, under algorithms of each family.
COVERING = [
    *zip(["masac", "qmix", "maa2c", "matd3", "mappo", "rainbow", "ippo"], MODELS, strict=True)
]


@needs_gpu
@pytest.mark.parametrize(
    ("algorithm", "model", "variant"),
    [
        *((algorithm, model, i % 2) for i, (algorithm, model) in enumerate(COVERING)),
        *(
            pytest.param(name, list(MODELS)[(i + 4 * variant) % 7], variant, marks=exhaustive)
            for i, name in enumerate(LEARNERS)
            for variant in (0, 1)
        ),
    ],
)
def test_every_model_restores_with_all_stateful_options(algorithm, model, variant):
    check_restores(**stateful_settings(algorithm, model, variant) | EAGER_GPU)


@needs_gpu
@pytest.mark.parametrize("task", [pytest.param(task, marks=costly) for task in TASKS])
def test_every_vmas_task_restores(task):
    check_restores(task=task, **EAGER_GPU)


GAMES = [name for name in task_config_registry if name.startswith("games/")]
FEATURES = {
    **{name: lambda name=name: {"task": name} for name in GAMES},
    "lbf": lambda: {"task": short("lbf/foraging_8x8_2p_2f_coop", max_steps=5), "render": True},
    "rware": lambda: {"task": short("rware/tiny_2ag", max_steps=5), "algorithm": "vdn"},
    "dying agents": lambda: {"task": from_functional(Duel), "algorithm": "qmix"},
    "truncation": lambda: {"task": from_functional(Glide), "algorithm": "iddpg"},
    "vector environment": lambda: {"task": from_pettingzoo(ComeAndGo)},
    "turns": lambda: {"task": short("pettingzoo/tictactoe"), "algorithm": "iql"},
    "attention": lambda: {"task": "games/memory", "model": TransformerConfig(over_agents=True)},
    "whole episodes": lambda: {"task": ScenarioTask(Countdown), **WHOLE_EPISODES},
    "replay of episodes": lambda: {
        "task": ScenarioTask(Countdown),
        "algorithm": "qmix",
        "model": small_gru(),
        **WHOLE_EPISODES,
    },
    "gradients through physics": lambda: {"task": ScenarioTask(Reach), "collect_with_grad": True},
    "self-play": lambda: {
        "task": from_functional(Duel),
        "model": small_gru(),
        "self_play": True,
        "self_play_interval": 12,
    },
    "random opponent": lambda: {"task": from_functional(Duel), "opponents": {"blue": "random"}},
}


@needs_gpu
@pytest.mark.parametrize("feature", FEATURES)
def test_every_kind_of_environment_and_of_batch_restores(feature):
    train_and_restore(**FEATURES[feature](), **EAGER_GPU)


@needs_gpu
def test_an_environment_whose_task_ignores_the_device_is_moved_there():
    run = tiny(DoorsTask(), **EAGER_GPU)
    before = weights(run)
    run.step()
    assert_differ(before, weights(run))
    assert run.collector.collect()["agents", "observation"].is_cuda


@needs_gpu
@pytest.mark.parametrize("algorithm", ["mappo", "masac", "maddpg", "qmix"])
@pytest.mark.parametrize(
    "devices",
    [
        ("cpu", "cuda", "cpu"),
        pytest.param(("cuda", "cuda", "cuda"), marks=costly),
        pytest.param(("cuda", "cpu", "disk"), marks=costly),
    ],
    ids=str,
)
def test_sampling_training_and_replay_each_keep_to_their_device(algorithm, devices):
    config = stateful_settings(algorithm, "gru", 0) | dict(zip(GPU, devices, strict=True))
    run = check_restores(**config)
    assert next(run.policy.parameters()).device.type == devices[1]
    if not run.on_policy:
        assert run.replay_buffers["agents"][:].device.type == devices[2].replace("disk", "cpu")


@needs_gpu
def test_collection_on_another_device_follows_the_weights():
    run = tiny(train_device="cuda", prefer_continuous_actions=False)
    run.step()
    *_, bias = run.policy.parameters()
    bias.data[4] = 100
    assert (run.collector.collect()["agents", "action"] == 4).all()


@needs_gpu
def test_episodes_are_numbered_and_summarized_as_on_the_cpu():
    run, on_cpu = (tiny(from_functional(Walk), **devices) for devices in (EAGER_GPU, CPU))

    def summarize(batch):
        returns = episode_metrics.get_finished_returns(batch, ["agents"])
        metrics = episode_metrics.summarize_batch(batch, ["agents"])
        metrics |= episode_metrics.summarize_returns("collection", returns)
        return metrics | episode_metrics.summarize_infos(batch, run.task)

    names = set()
    for _ in range(4):
        batch = run.collector.collect()
        batch["next", "info", "success"][0, ::2] = torch.nan
        names.update(metrics := summarize(batch))
        assert metrics == pytest.approx(summarize(batch.cpu()))
        expected = on_cpu.collector._number_episodes(batch["next", "done"].cpu())
        assert_same(batch["collector", "traj_ids"].cpu(), expected)
    assert expected.min() > 1
    assert {"collection/info/success", "collection/reward/episode_reward_max"} < names


@needs_gpu
def test_recorded_episodes_are_learned_from():
    task = "games/masked"
    trained(task, "iql", record_to="data", record_episodes=["training", "evaluation"], **EAGER_GPU)
    check_restores(task=task, algorithm="bc", offline_data="data", **EAGER_GPU)
    mixed = {"data": 1, "simulator": 1}
    check_restores(task=task, algorithm="iql", offline_data=mixed, **EAGER_GPU)


@needs_gpu
def test_a_trained_policy_is_evaluated_loaded_and_exported():
    run = trained("games/memory", model=small_gru(), normalize_observations=True, **EAGER_GPU)
    returns = [
        benchmarl.evaluate_checkpoint(run.folder_name, 4, experiment_patch=devices).returns
        for devices in (GPU, CPU)
    ]
    torch.testing.assert_close(*returns, check_device=False)

    observations = {"agents": torch.randn(5, *run.observation_spec["agents", "observation"].shape)}
    on_cpu, on_gpu = (benchmarl.load_policy(run.folder_name, device=d) for d in ("cpu", "cuda"))
    for _ in range(4):
        actions = on_cpu.act(observations), on_gpu.act(observations)
        torch.testing.assert_close(*actions, check_device=False)
    on_gpu.export("exported", "pt2")
    model = torch.export.load("exported/agents.pt2")
    assert all(tensor.is_cpu for tensor in model.state_dict.values())


# Compiled runs.


COMPILED = [
    ("mappo", "mlp", GPU),
    pytest.param("qmix", "gru", GPU, marks=costly),
    ("masac", "mlp", GPU | {"sampling_device": "cpu", "buffer_device": "cpu"}),
    pytest.param("masac", "gru", GPU, marks=costly),
    pytest.param("matd3", "cnn", GPU, marks=costly),
    pytest.param("mappo", "lstm", GPU | {"train_device": "cpu"}, marks=costly),
]


@needs_gpu
@pytest.mark.parametrize(("algorithm", "model", "devices"), COMPILED)
def test_a_compiled_run_needs_no_host_and_restores(algorithm, model, devices, monkeypatch):
    make, routines = RoutineMaker.__call__, []
    monkeypatch.setattr(
        RoutineMaker, "__call__", lambda *args: routines.append(make(*args)) or routines[-1]
    )
    run = check_restores(**stateful_settings(algorithm, model, 0) | devices, compile="always")
    assert "eager" not in run.compile_report()
    assert routines and all(type(routine) is CudaRoutine for routine in routines)


@needs_gpu
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [("mappo", "mlp"), ("qmix", "gru"), pytest.param("masac", "mlp", marks=costly)],
)
def test_compiled_steps_and_updates_draw_and_learn_as_eager_ones_do(algorithm, model, monkeypatch):
    # A compiled reset draws other samples than an eager one.
    compile_only(monkeypatch, "Collection", "The update")
    settings = {"task": ScenarioTask(Windy), "algorithm": algorithm, "evaluation": False, **GPU}
    settings["model"] = MODELS[model][1]()  # The GRU has dropout.
    compiled, eager = (trained(**settings, lr=1e-3, compile=each) for each in ("always", "never"))
    assert compiled.collector.compiler.active
    assert "in one call, with the optimizer" in compiled.compile_report()
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=1e-3, atol=1e-5)


@needs_simulated_gpu
@pytest.mark.parametrize(
    "make_task", [lambda: "balance", lambda: from_functional(Walk)], ids=["vmas", "functional"]
)
def test_a_compiled_iteration_waits_14_times_whatever_its_steps_resets_and_updates(make_task):
    sizes = {"on_policy_collected_frames_per_batch": 48, "on_policy_minibatch_size": 16}
    run = tiny(
        make_task(),
        **sizes,
        **GPU,
        max_n_iters=9,
        on_policy_n_minibatch_iters=5,
        compile="always",
        evaluation=False,
    )
    for _ in range(3):
        run.step()
    with count_waits() as waits:
        run.step()
    by_file = collections.Counter()
    for place, count in waits.items():
        by_file[place.rpartition(" at ")[2].partition(":")[0]] += count
    assert by_file == {
        # One after the rollout, one after the critic's pass, and one after all updates.
        "compilation/backends/cuda/routine.py": 3,
        # The others read small results while the GPU has next to nothing left to do.
        "compilation/runtime/device_loop.py": 1,
        "compilation/runtime/loop.py": 1,
        "compilation/runtime/program.py": 1,
        "rollout/collector.py": 1,
        "rollout/episode_metrics.py": 4,
        "environments/infos.py": 3,
    }


@needs_gpu
def test_a_run_in_a_group_has_the_bits_that_it_has_alone(monkeypatch):
    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)
    monkeypatch.setattr("benchmarl.benchmark.sweep._write_report", lambda path: None)

    def train(folder, seeds):
        config = ExperimentConfig(**TINY | GPU, compile="always")
        task, algorithm = from_functional(Walk), algorithm_config_registry["mappo"]()
        benchmark = Benchmark([algorithm], MlpConfig([8]), [task], seeds, config)
        benchmark.run(folder=folder, together=len(seeds))
        return {
            path.parent.name: outcome(path.parent) for path in Path(folder).rglob("checkpoints")
        }

    together, ((name, alone),) = train("together", [0, 1, 2]), train("alone", [1]).items()
    assert len(together) == 3
    assert_same(together[name], alone)


# Checkpoints move between devices.


@needs_gpu
@pytest.mark.parametrize(
    ("sampling", "training", "continuous"),
    [
        ("cuda", "cuda", True),
        pytest.param("cpu", "cuda", True, marks=costly),
        pytest.param("cuda", "cpu", True, marks=costly),
        pytest.param("cuda", "cuda", False, marks=costly),
        pytest.param("cpu", "cuda", False, marks=costly),
        ("cuda", "cpu", False),
    ],
)
def test_a_run_restores_exactly_on_its_devices_and_continues_without_them(
    sampling, training, continuous
):
    settings = {
        "sampling_device": sampling,
        "train_device": training,
        "prefer_continuous_actions": continuous,
    }
    straight, half = trained(**settings), trained(**settings, max_n_iters=2)
    command = ["-m", "benchmarl", "resume", half.folder_name, "experiment.max_n_iters=4"]
    new_process(*command)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))
    assert next(straight.policy.parameters()).device.type == training
    assert next(straight.collector.policy.parameters()).device.type == sampling

    if continuous:
        no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
        assert "_device=cpu" in python(*command, env=no_gpu, check=False).stderr
        changes = [
            "experiment.max_n_iters=5",
            "experiment.train_device=cpu",
            "experiment.sampling_device=cpu",
        ]
        assert "devices was" in python(*command, *changes, env=no_gpu).stderr
        assert outcome(half.folder_name)["checkpoint"]["state"]["n_iters_performed"] == 5


def list_tensors(run):
    """Return the weights, the optimizers' states and the stored observations."""
    optimizers = [each for group in run.optimizers.values() for each in group.values()]
    stored = [] if run.on_policy else run.replay_buffers.items()
    return [
        weights(run),
        [optimizer.state_dict()["state"] for optimizer in optimizers],
        [buffer[:]["next", group, "observation"] for group, buffer in stored],
    ]


@needs_gpu
@BOTH_WAYS
@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU)], ids=["to cpu", "to gpu"])
@pytest.mark.parametrize(
    "make_settings",
    [
        pytest.param(lambda: stateful_settings("masac", "mlp", 0), marks=costly),
        lambda: (
            stateful_settings("qmix", "mlp", 0) | {"task": "games/memory", "model": small_gru()}
        ),
    ],
    ids=["masac", "qmix"],
)
def test_a_run_moves_to_another_device_with_all_of_its_state(make_settings, first, second, compile):
    settings = {"compile": compile, "evaluation": False}
    half = trained(**make_settings() | settings | first, max_n_iters=3)
    moved = Experiment.reload_from_file(half.folder_name, second | {"max_n_iters": 5})
    torch.testing.assert_close(
        list_tensors(moved), list_tensors(half), rtol=0, atol=0, check_device=False
    )
    before = weights(moved)
    moved.run()
    assert_differ(before, weights(moved))
    assert next(moved.policy.parameters()).device.type == second["train_device"]


class KeepsTensors(Callback):
    """Keeps a generator and the rewards on the sampling device."""

    def on_setup(self):
        self.generator = torch.Generator(self.experiment.config.sampling_device).manual_seed(0)
        self.kept = []

    def on_batch_collected(self, batch):
        self.kept.append(torch.rand_like(batch["next", "agents", "reward"]))
        self.kept[-1].uniform_(generator=self.generator)


class StartsFromATable(Walk):
    """Its reset reads a tensor that has to stay on the CPU."""

    def __init__(self):
        super().__init__()
        self.starts = torch.tensor([[0, 1]])

    def reset(self, n_envs):
        return {"position": self.starts * super().reset(n_envs)["position"]}


@needs_gpu
def test_a_callbacks_tensors_return_to_the_gpu():
    half = trained(
        "games/memory", callbacks=[KeepsTensors()], sampling_device="cuda", max_n_iters=2
    )
    rest = Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, [KeepsTensors()])
    rest.run()
    straight = trained("games/memory", callbacks=[KeepsTensors()], sampling_device="cuda")
    assert_same(rest.callbacks[0].kept, straight.callbacks[0].kept)


@needs_gpu
@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU)], ids=["to cpu", "to gpu"])
def test_the_users_own_tensors_and_generators_do_not_hinder_a_move(first, second):
    task = from_functional(StartsFromATable)
    half = trained(task, callbacks=[KeepsTensors()], max_n_iters=2, **first)
    moved = trained(task, callbacks=[KeepsTensors()], restore_file=half.folder_name, **second)
    assert moved.collector.env.base_env.rules.starts.is_cpu
    assert len({tensor.sum().item() for tensor in moved.callbacks[0].kept}) == 4


@needs_gpu
@pytest.mark.parametrize(
    ("n_kills", "compile"),
    [(2, "never"), *(pytest.param(10, each, marks=costly) for each in ("never", "always"))],
)
def test_a_run_that_is_killed_again_and_again_ends_in_the_same_bits(n_kills, compile):
    settings = {
        "max_n_iters": 3 * n_kills + 3,
        "checkpoint_interval": 12,
        "compile": compile,
        **GPU,
    }
    straight = trained(**settings)
    # This way of looking for a GPU leaves it usable in the forked attempts.
    environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    script = ROOT / "test/support/kill_loop.py"
    report = python(script, n_kills, repr(settings), env=environment).stdout
    assert int(report.splitlines()[-1].split()[0]) == n_kills
    assert_same(outcome(straight.folder_name), outcome("killed"))


# Each role has its own random numbers on the GPU too.


class Windy(Reach):
    """Its rewards are noise that is drawn on the device, whatever the agents do."""

    def reward(self, agent):
        return torch.rand(self.world.batch_dim, device=self.world.device)


class Lottery(Walk):
    """The same, as a functional environment."""

    def step(self, state, actions):
        reward = torch.rand_like(state["position"].float())
        return super().step(state, actions)._replace(reward={"agents": reward}, terminated=None)


NOISY_TASKS = pytest.mark.parametrize(
    "make_task",
    [lambda: ScenarioTask(Windy), lambda: from_functional(Lottery)],
    ids=["vmas", "functional"],
)


@needs_gpu
@NOISY_TASKS
@BOTH_WAYS
def test_what_an_environment_draws_depends_on_the_seed_and_not_on_the_policy(make_task, compile):
    def play(algorithm, seed, is_greedy):
        settings = {"evaluation_deterministic_actions": is_greedy, "compile": compile, **GPU}
        run = tiny(make_task(), algorithm, seed=seed, prefer_continuous_actions=False, **settings)
        batches = [run.collector.collect()["next", "agents", "reward"] for _ in range(2)]
        assert not torch.equal(*batches)
        return [*batches, run.evaluator.play(run.policy, 0).returns["agents"]]

    first = play("mappo", 0, is_greedy=True)
    assert_same(first, play("iql", 0, is_greedy=False))
    assert not any(map(torch.equal, first, play("mappo", 1, is_greedy=True)))


class DrawsOnTheGpu(Callback):
    """Draws, and builds and plays an environment of its own, in the middle of training."""

    def on_batch_collected(self, batch):
        torch.rand(3, device="cuda")
        self.experiment.env_func().rollout(2)


@needs_gpu
@NOISY_TASKS
def test_evaluation_callbacks_and_other_code_do_not_change_what_is_learned(make_task):
    plain = trained(make_task(), evaluation=False, **EAGER_GPU)
    torch.manual_seed(5)
    state = torch.cuda.get_rng_state()
    busy = trained(make_task(), evaluation_interval=12, callbacks=[DrawsOnTheGpu()], **EAGER_GPU)
    assert_same(weights(plain), weights(busy))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@needs_gpu
@NOISY_TASKS
@BOTH_WAYS
def test_an_environments_stream_on_the_gpu_restores(make_task, compile):
    train_and_restore(make_task(), compile=compile, **GPU)


@needs_gpu
def test_a_sub_environment_that_seeds_torch_leaves_the_gpus_generator_alone():
    torch.rand(3, device="cuda")
    state = torch.cuda.get_rng_state()
    with swap_rng(CpuRngs()):
        torch.manual_seed(1)
    assert torch.equal(torch.cuda.get_rng_state(), state)


STARTS_CUDA_LATE = """
import sys, torch
from benchmarl.rng import RandomStream

stream = RandomStream(0, "training")
assert not torch.cuda.is_initialized()
if sys.argv[1] == "resume":
    stream.load_state_dict(torch.load("stream.pt"))
else:
    torch.cuda.init()
    with stream.active():
        print(torch.rand((), device="cuda").item())
    torch.save(stream.state_dict(), "stream.pt")
with stream.active():
    print(torch.rand((), device="cuda").item())
with RandomStream(0, "training").active():
    print(torch.rand((), device="cuda").item())
"""


@needs_gpu
def test_a_stream_that_is_older_than_cudas_start_is_seeded_saved_and_restored_there():
    first, second, seeded = new_process("-c", STARTS_CUDA_LATE, "start").stdout.split()
    assert first == seeded != second
    assert new_process("-c", STARTS_CUDA_LATE, "resume").stdout.split() == [second, seeded]


# Compiled code on the device.


class ClimbsLevels(Reach):
    """A scenario whose reset has an `if` that protects an index."""

    def make_world(self, batch_dim, device):
        self.level = torch.zeros(batch_dim, dtype=torch.long, device=device)
        self.table, self.bonus = torch.arange(7.0, device=device), self.level.float()
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.level = self.level + 1
        if (self.level < 7).all():
            self.bonus = self.table[self.level]
        else:
            self.bonus = self.bonus * 0

    def reward(self, agent):
        return super().reward(agent) + self.bonus


@needs_gpu
def test_an_if_protects_an_index_after_a_failed_guard_and_after_a_restore():
    def train(**settings):
        task = ScenarioTask(ClimbsLevels, max_steps=4)
        return trained(task, **GPU, compile="always", evaluation=False, **settings)

    straight, half = train(max_n_iters=6), train(max_n_iters=4)
    assert "compiled (1 graph(s), 4 calls). 5 more ran eagerly" in straight.compile_report()
    assert_same(weights(straight), weights(train(max_n_iters=6, restore_file=half.folder_name)))


class CountsOnTheCpu(Reach):
    def make_world(self, batch_dim, device):
        self.clock = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def post_step(self):
        self.clock = self.clock + 1


@needs_gpu
def test_a_step_that_changes_a_tensor_on_the_cpu_runs_eagerly():
    run = tiny(ScenarioTask(CountsOnTheCpu, max_steps=9), **GPU, compile="always", evaluation=False)
    run.step()
    assert "Collection: eager, because it changes a tensor that is not on" in run.compile_report()
    clock = run.collector._simulator._vmas.scenario.clock
    assert (clock.is_cpu, clock.tolist()) == (True, [6, 6])


@needs_gpu
def test_a_graph_with_large_products_outlives_another(capsys):
    """Deleting a graph frees cuBLAS's workspace, which another graph must not be using."""

    def compile_product(size):
        arguments = list(torch.randn(2, size, size, device="cuda"))
        graph = trace(lambda _, x: [(x[0] @ x[1]).tanh().sum(0)], arguments, {}, size)
        program = Program(select_backend(graph), arguments)
        assert program.backend.torch_fallbacks == ["aten.mm.default"] and program.run()
        return program

    kept, dropped = compile_product(300), compile_product(320)
    first = kept.results[0].clone()
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.ones(2**23, device="cuda")
    assert kept.run() and torch.equal(kept.results[0], first) and bystander.eq(1).all()
    torch.testing.assert_close(first, torch.mm(*kept.arguments).tanh().sum(0), rtol=0, atol=1e-2)
    assert "not as a CUDA graph" not in capsys.readouterr().err


@needs_gpu
def test_inputs_and_results_on_the_cpu_are_copied():
    def function(_, inputs):
        return [(inputs[0] * inputs[1].to("cuda")).sum(1).cpu()]

    arguments = [torch.rand(5, 3, device="cuda"), torch.rand(3)]
    program = Program(select_backend(trace(function, arguments, {}, 5)), arguments)
    for _ in range(2):
        arguments[1] += 1
        assert program.run()
        torch.testing.assert_close(program.results, function(None, arguments))


# Sums have a fixed order.


def read_flags():
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "fused attention": torch.backends.cuda.mem_efficient_sdp_enabled(),
    }


@needs_gpu
def test_deterministic_algorithms_are_on_only_while_a_run_works(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, seen = read_flags(), []

    class ReadsFlags(Callback):
        def on_train_end(self, *_):
            seen.append(read_flags())

    run = tiny("games/memory", callbacks=[ReadsFlags()], **EAGER_GPU)
    run.step()
    assert read_flags() == before
    assert seen == [{name: not value for name, value in before.items()}]


@needs_gpu
@pytest.mark.filterwarnings("default")
def test_an_operation_without_a_deterministic_kernel_is_named():
    class Pools(Callback):
        def on_batch_collected(self, batch):
            image = torch.ones(1, 1, 5, 5, device="cuda", requires_grad=True)
            nn.functional.adaptive_avg_pool2d(image, 2).sum().backward()

    run = tiny("games/memory", callbacks=[Pools()], **EAGER_GPU)
    with pytest.warns(UserWarning, match="no deterministic GPU kernel for .*adaptive_avg_pool2d"):
        run.step()


@needs_gpu
@BOTH_WAYS
def test_an_extension_trains_and_restores_there(compile):
    settings = GPU | {"compile": compile, "schedule_frames": 48}
    run = train_and_restore("games/meeting", extend("mappo", Surprise), **settings)
    assert all(each.is_cuda for each in run.extensions["agents"]["surprise"].parameters())
    assert compile == "never" or "eager" not in run.compile_report()
