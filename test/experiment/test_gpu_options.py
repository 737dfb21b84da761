"""`experiment.device`, TF32, a full GPU and the hint about an idle one, all without a GPU.

The device `cpu:0` stands in for another device, since every machine has it.
"""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
import yaml

from benchmarl.algorithms import MappoConfig
from benchmarl.callbacks import Callback
from benchmarl.cuda_flags import use_cuda_flags
from benchmarl.environments import task_config_registry
from benchmarl.errors import BenchmarlError, ConfigError
from benchmarl.experiment import Experiment, ExperimentConfig, idle_gpu
from benchmarl.experiment import experiment as experiment_module
from benchmarl.gpu_memory import is_out_of_gpu_memory
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import MlpConfig
from benchmarl.training.update import LossGradients
from support.helpers import TINY, assert_same, newest_checkpoint, tiny, trained, weights

GAME = "games/two_step"
FIELDS = ("sampling_device", "train_device", "buffer_device")


def get_devices(config):
    return [getattr(config, name) for name in FIELDS]


def compose_job(*overrides):
    (job,) = compose_jobs(["algorithm=iql", f"task={GAME}", *overrides])
    job.check(runs_here=False)
    return job


def test_device_fills_the_devices_that_are_not_named_and_names_no_other_run():
    plain, whole = compose_job(), compose_job("experiment.device=cuda", "preset=tuned")
    partly = compose_job("experiment.buffer_device=cpu", "experiment.device=1")
    assert get_devices(whole.config) == ["cuda"] * 3
    assert get_devices(partly.config) == ["cuda:1", "cuda:1", "cpu"]
    assert "Your overrides of device=cuda:1: buffer_device=cpu" in partly.startup_messages
    jobs = plain, whole, partly
    assert [(j.needs_gpu, j.takes_any_gpu) for j in jobs] == [(0, 0), (1, 1), (1, 0)]
    assert partly.name == plain.name


def test_one_config_object_serves_runs_on_different_devices():
    def build(config):
        task = task_config_registry[GAME].get_from_yaml()
        return Experiment(task, MappoConfig(), MlpConfig([8]), 0, config).config

    config = ExperimentConfig.get_from_yaml()
    config.device, config.buffer_device = "cpu:0", "cpu"
    used = build(config)
    assert get_devices(used) == ["cpu:0", "cpu:0", "cpu"]
    assert get_devices(build(dataclasses.replace(used, device="cpu"))) == ["cpu"] * 3
    config.device = None
    assert get_devices(build(config)) == ["cpu"] * 3


def test_device_moves_a_saved_run_both_ways_but_leaves_a_buffer_on_disk():
    def resume(run, **patch):
        resumed = Experiment.reload_from_file(run.folder_name, patch)
        resumed.run()
        assert resumed.folder_name == run.folder_name
        return get_devices(resumed.config)

    run = trained(GAME, "iql", device="cpu:0", max_n_iters=1)
    saved = yaml.safe_load((run.folder_name / "config.yaml").read_text())["experiment"]["fields"]
    assert [saved[name] for name in FIELDS] == ["cpu:0"] * 3
    assert resume(run, max_n_iters=2, device="cpu") == ["cpu"] * 3
    assert resume(run, max_n_iters=3, device="cpu:0", buffer_device="disk")[1:] == ["cpu:0", "disk"]
    assert resume(run, max_n_iters=4, train_device="cpu") == ["cpu:0", "cpu", "disk"]
    assert resume(run, max_n_iters=5, device="cpu") == ["cpu", "cpu", "disk"]
    with pytest.raises(ConfigError, match=r"resume RUN experiment.device=cpu` moves the whole run"):
        resume(run, train_device="cuda:99")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, r"device is 'cuda:99', .* no such device .* experiment.device=cpu"),
        ({"device": "GPU"}, "A GPU is named cuda"),
        ({"device": "disk"}, "experiment.device is 'disk'"),
        ({"group_overrides": {"agents": {"device": "cpu"}}}, "cannot differ by group"),
        ({"device": "cpu:0", "train_device": "cpu", "collect_with_grad": True}, "with_grad"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ExperimentConfig(**settings).validate(on_policy=True)


def read_tf32_flags():
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    return tuple(operation.fp32_precision for operation in operations)


@pytest.fixture
def _reset_tf32_flags():
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
)
@pytest.mark.usefixtures("_reset_tf32_flags")
def test_tf32_is_off_in_a_gpu_run_whatever_the_process_has_set(owner, name, value):
    setattr(owner, name, value)
    before = read_tf32_flags()
    with use_cuda_flags(["cpu", "cpu"]):
        assert read_tf32_flags() == before
    with use_cuda_flags(["cpu", "cuda:1"]):
        assert read_tf32_flags() == ("ieee",) * 3
        assert torch.backends.cudnn.allow_tf32 is False  # `cudnn.flags` reads this.
    assert (read_tf32_flags(), getattr(owner, name)) == (before, value)


def test_tf32_covers_only_the_updates_and_changes_nothing_on_a_cpu(monkeypatch):
    seen, call = set(), LossGradients.__call__

    class Watch(Callback):
        def on_batch_collected(self, batch):
            seen.add(("collection", *set(read_tf32_flags())))

        def on_evaluation_end(self, rollouts):
            seen.add(("evaluation", *set(read_tf32_flags())))

    def watch_loss(*arguments):
        seen.add(("update", *set(read_tf32_flags())))
        return call(*arguments)

    before, plain = read_tf32_flags(), trained(GAME, max_n_iters=1)
    monkeypatch.setattr(LossGradients, "__call__", watch_loss)
    monkeypatch.setattr(experiment_module, "use_cuda_flags", lambda _: use_cuda_flags(["cuda"]))
    with pytest.warns(UserWarning, match="precision=tf32 has no effect .* On cpu, this run uses"):
        run = trained(GAME, precision="tf32", max_n_iters=1, callbacks=[Watch()])
    assert seen == {("collection", "ieee"), ("update", "tf32"), ("evaluation", "ieee")}
    assert read_tf32_flags() == before
    assert_same(weights(run), weights(plain))


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 7.79 GiB of "
        "which 512.00 MiB is free. Including non-PyTorch memory, this process has 7.2 GiB in use."
    )


@pytest.mark.parametrize(
    ("part", "method", "activity", "field"),
    [
        (lambda r: r.collector, "collect", "collected", "on_policy_collected_frames_per_batch"),
        (lambda r: r.learners["agents"].batches, "store", "stored", "on_policy_collected_frames"),
        (lambda r: r.learners["agents"].update, "check_guards", "updated", "on_policy_minibatch"),
        (lambda r: r.evaluator, "play", "evaluated", "evaluation_episodes"),
        (lambda r: torch, "save", "saved", None),
    ],
    ids=["collecting", "storing", "training", "evaluating", "saving"],
)
def test_a_full_gpu_names_the_field_of_that_phase(part, method, activity, field, monkeypatch):
    run = tiny(GAME, evaluation_interval=12, checkpoint_interval=12)
    run.step()
    checkpoint = newest_checkpoint(run.folder_name)
    content = checkpoint.read_bytes()
    monkeypatch.setattr(part(run), method, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        run.run()
    message = str(caught.value)
    assert isinstance(caught.value, BenchmarlError)
    assert f"{activity} (2.00 GiB more was needed, and 512.00 MiB of 7.79 GiB was free)" in message
    assert (f"Lower experiment.{field}" if field else "Lower model.num_cells") in message
    assert message.endswith("The checkpoint at 12 frames is intact.")
    assert [path.read_bytes() for path in checkpoint.parent.iterdir()] == [content]


def test_a_full_gpu_while_building_names_the_most_unusual_size(monkeypatch):
    monkeypatch.setattr(ExperimentConfig, "make_optimizer", run_out_of_memory)
    monkeypatch.setattr(ExperimentConfig, "_check_optimizer", lambda _: None)
    with pytest.raises(torch.OutOfMemoryError, match=r"built .* Lower experiment.evaluation_epi"):
        tiny(GAME, evaluation_episodes=50)


def test_a_full_gpu_in_a_trace_is_no_graph_break(monkeypatch):
    run = tiny(GAME, compile="always")
    monkeypatch.setattr("benchmarl.compilation.trace.tracer.Tracer.__enter__", run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError, match=r"collected .* experiment.compile=never"):
        run.step()
    assert run.collector.compiler.active


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be reported later", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes.", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("DefaultCPUAllocator: can't allocate memory", False),
    ],
)
def test_other_libraries_messages_are_recognized(message, is_full):
    assert is_out_of_gpu_memory(RuntimeError(message)) == is_full


@pytest.fixture
def gpus(monkeypatch):
    """Put an `nvidia-smi` on the path, whose GPUs 0 to 2 are in use, and whose GPU 3 is idle."""
    rows = ["97, 100, 8000", "0, 7000, 8000", "[N/A], 0, 8000", "2, 300, 8000"]
    lines = (f"echo '{i}, GPU-{i}abc, {row}, Card {i}'" for i, row in enumerate(rows))
    program = Path("nvidia-smi").absolute()
    program.write_text("\n".join(["#!/bin/sh", *lines]))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return program


def test_only_a_visible_gpu_without_work_is_idle(gpus, monkeypatch):
    assert idle_gpu.find_idle_gpu() == ("cuda:3", "Card 3")
    cases = {"3": "cuda", "0,GPU-3a": "cuda:1", "0,1,2": None, "": None, "-1,3": None}
    for visible, device in cases.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert idle_gpu.find_idle_gpu() == (device and (device, "Card 3"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    gpus.write_text("#!/bin/sh\necho 'The driver is not running.'; exit 9")
    assert idle_gpu.find_idle_gpu() is None


def test_a_long_and_large_run_mentions_an_idle_gpu_once(gpus, monkeypatch, capsys):
    class Stop(Callback):
        def on_iteration_end(self, metrics):
            self.experiment.stop()

    def count_hints(**settings):
        settings = {"max_n_iters": 10_000, "compile": "never", "evaluation": False} | settings
        trained(GAME, callbacks=[Stop()], **settings)
        return capsys.readouterr().err.count("experiment.device=cuda:3 is likely to be faster")

    size = sum(weight.numel() for weight in tiny(GAME).losses["agents"].parameters())
    products = size * TINY["on_policy_minibatch_size"] * 2  # Two agents share the weights.
    monkeypatch.setattr(idle_gpu, "MIN_PRODUCTS_PER_UPDATE", products + 1)
    assert count_hints() == 0
    monkeypatch.setattr(idle_gpu, "MIN_ENVS", 3)
    assert count_hints(on_policy_n_envs_per_worker=3) == 1
    monkeypatch.setattr(idle_gpu, "MIN_PRODUCTS_PER_UPDATE", products)
    assert count_hints(run_name="a") == 1
    assert count_hints(run_name="a", max_n_iters=20_000) == 0
    assert count_hints(device="cpu") == count_hints(max_n_iters=4) == 0
