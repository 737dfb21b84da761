"""`experiment.device`, TF32 and a lack of memory, on a GPU or on the simulated one."""

import gc

import numpy as np
import pytest
import torch

from benchmarl import evaluate_checkpoint
from benchmarl.callbacks import Callback
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Experiment
from benchmarl.experiment.out_of_memory import GpuMemoryError
from support.helpers import assert_same, tiny, trained, weights
from support.simulated_gpu import (
    IS_SIMULATED,
    limit_memory,
    needs_gpu,
    needs_simulated_gpu,
    run_tests_on_simulated_gpu,
)

pytestmark = pytest.mark.slow


@pytest.mark.skipif(IS_SIMULATED, reason="this is the simulated run")
def test_these_tests_pass_on_the_simulated_gpu():
    run_tests_on_simulated_gpu(__file__, "-m", "slow")


def find_devices(run):
    tensors = next(run.policy.parameters()), run.replay_buffers["agents"][:]["agents", "action"]
    return {run.collector.env.device.type, *(tensor.device.type for tensor in tensors)}


@needs_gpu
def test_one_option_moves_a_run_to_the_gpu_and_back():
    folder = trained(algorithm="masac", max_n_iters=1).folder_name
    for n_iters, device in ((2, "cuda"), (3, "cpu")):
        run = Experiment.reload_from_file(folder, {"device": device, "max_n_iters": n_iters})
        run.step()
        run.save_checkpoint()
        assert (find_devices(run), run.folder_name) == ({device}, folder)
        run.close()
    assert evaluate_checkpoint(folder, experiment_patch={"device": "cuda"}).returns


@needs_gpu
@pytest.mark.filterwarnings("error:.*tf32")
def test_tf32_is_on_only_in_updates():
    seen = set()

    class Watch(Callback):
        def on_batch_collected(self, batch):
            seen.add(("collection", torch.backends.cudnn.conv.fp32_precision))

        def on_train_step(self, batch, group):
            seen.add(("update", torch.backends.cuda.matmul.fp32_precision))

    trained(device="cuda", precision="tf32", max_n_iters=1, callbacks=[Watch()])
    assert seen == {("collection", "ieee"), ("update", "tf32")}
    assert torch.backends.cudnn.allow_tf32


@needs_simulated_gpu
@pytest.mark.parametrize("mode", ["never", "always"])
def test_a_run_with_too_little_memory_stops_or_has_the_usual_bits(mode):
    """Each limit makes a later allocation fail, until none does."""
    settings = {"algorithm": "iql", "device": "cuda", "compile": mode, "max_n_iters": 1}
    settings["off_policy_memory_size"] = 2000
    expected, messages = trained("games/two_step", **settings), []
    for power in range(12):
        run = tiny("games/two_step", **settings)
        gc.collect()
        try:
            with limit_memory(500 * 3**power):
                run.run()
            break
        except GpuMemoryError as error:
            messages.append(str(error))
    assert run.compile_report() == expected.compile_report()
    assert_same(weights(run), weights(expected))
    assert "Lower experiment.off_policy_collected_frames_per_batch" in messages[0]
    assert any("Lower experiment.off_policy_memory_size" in each for each in messages)
    assert all("experiment.buffer_device=cpu" in message for message in messages)


@needs_gpu
@pytest.mark.parametrize("mode", ["never", "always"])
def test_smax_keeps_its_arrays_on_the_gpu_and_restores_exactly(mode, monkeypatch):
    import jax

    from benchmarl.environments.jaxmarl import on_device

    if IS_SIMULATED:  # JAX cannot see that device, so copies stand in for DLPack.
        monkeypatch.setattr(on_device, "find_jax_gpu", lambda _: jax.devices()[0])
        monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda tensor: tensor.cpu().numpy())
        monkeypatch.setattr(torch, "from_dlpack", lambda x: torch.tensor(np.array(x)).cuda())
    elif jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")

    def train(**settings):
        task = task_config_registry["smax/3m"].get_from_yaml()
        return trained(task, task_config={"max_steps": 7}, device="cuda", compile=mode, **settings)

    straight, resumed = train(), train(restore_file=train(max_n_iters=2).folder_name)
    assert all(
        tensor.is_cuda for tensor in resumed.collector.env.base_env.outputs.values(True, True)
    )
    assert mode == "never" or "eager" not in resumed.compile_report()
    assert_same(weights(resumed), weights(straight))
