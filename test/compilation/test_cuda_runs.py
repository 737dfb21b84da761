"""Whole runs on the CUDA back end, whose kernels are built as C++ and run on the CPU."""

import pytest
import torch

from benchmarl.compilation.backends import plans
from benchmarl.compilation.backends.cuda import render
from benchmarl.compilation.backends.cuda.routine import CudaRoutine, RoutineMaker
from benchmarl.compilation.runtime.device_loop import DeviceLoop
from benchmarl.environments import from_vmas, task_config_registry
from benchmarl.models import GruConfig
from benchmarl.tensordict_utils import flatten_tensors
from support.compiling import assert_trains_like_eager, check_steps_agree, slow
from support.helpers import assert_same, tiny, trained, weights
from support.restoring import check_split_equals_straight

from .conftest import compile_only
from .test_compiled_runs import assert_gradients_close
from .test_cuda_kernels import compile_for_gpus
from .test_user_scenarios import BranchesLate, EndsUnevenly

pytestmark = pytest.mark.usefixtures("cuda_driver")
SIZES = {
    "on_policy_n_envs_per_worker": 5,
    "on_policy_collected_frames_per_batch": 100,
    "on_policy_minibatch_size": 50,
    "off_policy_n_envs_per_worker": 5,
    "off_policy_collected_frames_per_batch": 100,
    "off_policy_train_batch_size": 40,
    "off_policy_n_optimizer_steps": 4,
    "off_policy_memory_size": 400,
    "evaluation": False,
    "compile": "always",
}


def get_task(name):
    task = task_config_registry[name].get_from_yaml()
    task.config["max_steps"] = 12
    return task


def train_in_both_orders(driver, *arguments, **settings):
    """Return a compiled run, which has the same bits in whichever order the threads go."""
    driver.order = "forward"
    first = trained(*arguments, **SIZES | settings)
    driver.order = "scattered"
    second = trained(*arguments, **SIZES | settings)
    assert_same(weights(first), weights(second))
    assert second.collector.compiler.active
    assert all(learner.compiler.active for learner in second.learners.values())
    assert all(driver.captures)
    return second


# These have no contacts, contacts with lines and boxes, lidars, joints, goals that are Python
# references with communication, and a rejection loop within a step.
@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    ["simple_spread", "balance", "navigation", "joint_passage", "simple_reference", "discovery"],
)
def test_vmas_steps_agree_with_eager_ones(task, cuda_driver):
    is_continuous = task != "simple_spread"
    settings = {"prefer_continuous_actions": is_continuous, "max_n_iters": 2}
    run = train_in_both_orders(cuda_driver, get_task(f"vmas/{task}"), **settings)
    # Just after a reset, the joints magnify rounding to 2e-5, on the CPU's back end too.
    check_steps_agree(run, 25, is_stiff=task == "joint_passage")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lbf/foraging_8x8_2p_2f_coop", "rware/tiny_4ag"])
def test_gridworld_steps_equal_eager_ones(task, cuda_driver):
    collector = train_in_both_orders(cuda_driver, get_task(task), max_n_iters=2).collector
    simulator, stepper, current = collector._simulator, collector.stepper, collector._current
    with simulator.active(), torch.no_grad():
        for _ in range(30):
            stepper.begin()
            with simulator.rollback_on_exit(), torch.random.fork_rng():
                compiled = {k: x[:, 0] for k, x in stepper.step_compiled(current, 1)[0].items()}
            eager, current = stepper.step_function(current)
            torch.testing.assert_close(compiled, flatten_tensors(eager), rtol=1e-5, atol=1e-6)
            current = collector.env.maybe_reset(current)


UPDATES = {
    "mappo": {},
    "masac": {},
    "qmix": {},
    "ippo with its own parameters": {"share_policy_params": False},
    "qmix with a gru": {"model": GruConfig(hidden_size=8, mlp_num_cells=[8]), "sequence_length": 5},
}


@pytest.mark.usefixtures("compile_only_updates")
@pytest.mark.parametrize("case", [name if name == "mappo" else slow(name) for name in UPDATES])
def test_updates_agree_with_eager_ones_and_never_need_the_host(case, cuda_driver, monkeypatch):
    make = RoutineMaker.__call__
    routines = []
    monkeypatch.setattr(
        RoutineMaker, "__call__", lambda *args: routines.append(make(*args)) or routines[-1]
    )
    arguments, settings = ("balance", case.split()[0]), SIZES | UPDATES[case] | {"lr": 0.001}
    eager = trained(*arguments, **settings | {"compile": "never", "max_n_iters": 2})
    cuda_driver.order = "scattered"
    run = trained(*arguments, **settings, max_n_iters=2)
    torch.testing.assert_close(weights(run), weights(eager), rtol=1e-3, atol=1e-5)
    assert "in one call, with the optimizer" in run.compile_report()
    assert all(type(routine) is CudaRoutine for routine in routines)

    update, minibatch = run.learners["agents"].update, next(run.learners["agents"].minibatches)
    with torch.random.fork_rng():
        compiled = update.compute_gradients.call_compiled(minibatch)
    assert_gradients_close(compiled, update.eager_gradients(minibatch.gather()))
    cuda_driver.order = "forward"
    assert_same(weights(run), weights(trained(*arguments, **settings, max_n_iters=2)))


@pytest.mark.parametrize("ends", ["evenly", slow("unevenly")])
def test_resets_on_the_device_have_the_bits_of_those_between_its_runs(ends, monkeypatch):
    compile_only(monkeypatch, "Collection", "Resets")

    def train():
        task = get_task("vmas/simple_spread")
        task = task if ends == "evenly" else from_vmas(EndsUnevenly, max_steps=7)
        run = tiny(task, **SIZES, max_n_iters=100)
        for _ in range(3):
            run.step()
        calls = []
        with monkeypatch.context() as patch:
            repeat = CudaRoutine.run
            patch.setattr(CudaRoutine, "run", lambda *args: calls.append(args) or repeat(*args))
            batch = run.collector.collect()
        assert batch["next", "done"].any()
        return flatten_tensors(batch), run.collector.state_dict(), len(calls)

    *inside, n_waits = train()
    monkeypatch.setattr(DeviceLoop, "_select_resets", lambda _: [])
    *outside, more_waits = train()
    assert_same(inside, outside)
    assert n_waits == 1 < more_waits


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["mappo", "masac"])
def test_a_run_restores_exactly(algorithm):
    case = {"task": "navigation", "algorithm": algorithm, **SIZES}
    case |= {"evaluation": True, "evaluation_interval": 200}
    run = check_split_equals_straight({"run": case})["run"]
    assert "eager," not in run.compile_report()


@pytest.mark.slow
def test_a_failed_guard_leaves_its_step_to_the_eager_code():
    sizes = {"on_policy_collected_frames_per_batch": 20}
    run = assert_trains_like_eager(lambda: {"task": from_vmas(BranchesLate, max_steps=99)}, **sizes)
    assert run.collector.compiler.active and run.collector.compiler.guard_failures == 20


@pytest.mark.slow
def test_wrong_kernels_make_a_run_slower_and_not_wrong(monkeypatch):
    def render_wrongly(*arguments):
        source, blocks = render_kernel(*arguments)
        return source.replace("op_tanh(", "op_sin("), blocks

    render_kernel = render.render_kernel
    monkeypatch.setattr(render, "render_kernel", render_wrongly)
    monkeypatch.setattr(plans, "_hash_planner_source", lambda _: "with a wrong tanh")
    run = assert_trains_like_eager(dict)
    assert "Collection: eager, because the compiled step disagrees" in run.compile_report()
    assert "agents: eager, because its compiled results disagree" in run.compile_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "algorithm"),
    [
        ("vmas/balance", "mappo"),
        ("lbf/foraging_8x8_2p_2f_coop", "qmix"),
        pytest.param("vmas/navigation", "masac", marks=pytest.mark.exhaustive),
        pytest.param("rware/tiny_4ag", "ippo", marks=pytest.mark.exhaustive),
    ],
)
def test_a_runs_kernels_compile_for_gpus(task, algorithm, cuda_driver):
    trained(get_task(task), algorithm, **SIZES, max_n_iters=2)
    assert len(cuda_driver.sources) >= 5
    for source in cuda_driver.sources:
        compile_for_gpus(source)
