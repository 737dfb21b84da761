"""Build tiny experiments, and read and compare the files that they write."""

import json
from pathlib import Path

import torch

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.storage.checkpoint import read_checkpoint
from benchmarl.storage.run_folder import RunFolder
from support.processes import python as python

ROOT = Path(__file__).parents[2]
# The algorithms that learn from rewards, and from nothing else.
LEARNERS = [name for name in algorithm_config_registry if name not in ("bc", "mappo_lagrangian")]

# A batch has six steps and an episode has eight, so iterations 1 to 3 end in mid-episode.
TINY = {
    "max_n_iters": 4,
    "on_policy_n_envs_per_worker": 2,
    "on_policy_collected_frames_per_batch": 12,
    "on_policy_minibatch_size": 6,
    "on_policy_n_minibatch_iters": 2,
    "off_policy_n_envs_per_worker": 2,
    "off_policy_collected_frames_per_batch": 12,
    "off_policy_train_batch_size": 6,
    "off_policy_n_optimizer_steps": 2,
    "off_policy_memory_size": 30,
    "exploration_anneal_frames": 40,
    "lr": 0.01,
    "evaluation_interval": 36,
    "evaluation_episodes": 2,
    "render": False,
}
TINY_COMMAND = [
    "algorithm=mappo",
    "task=vmas/balance",
    "task.max_steps=8",
    "model.num_cells=[8]",
    "critic_model.num_cells=[8]",
    *(f"experiment.{name}={value}" for name, value in TINY.items()),
]


def tiny(
    task="balance",
    algorithm="mappo",
    *,
    task_config=(),
    model=None,
    critic=None,
    seed=0,
    callbacks=(),
    **config,
):
    """Build an experiment with the `TINY` settings, which trains in a fraction of a second.

    `task` is a task, a name such as "games/matrix", or the bare name of a VMAS scenario.
    `algorithm` is a config or its name. Other keywords override fields of `ExperimentConfig`.
    """
    if isinstance(task, str) and task.startswith("games/"):
        task = task_config_registry[task].get_from_yaml()
    elif isinstance(task, str):
        task = task_config_registry[f"vmas/{task}"].get_from_yaml()
        task.config["max_steps"] = 8
    task.config.update(task_config)
    if isinstance(algorithm, str):
        algorithm = algorithm_config_registry[algorithm]()
    config = ExperimentConfig(**{**TINY, **config})
    return Experiment(task, algorithm, model or MlpConfig([8]), seed, config, critic, callbacks)


def trained(*args, **kwargs):
    """Build an experiment as `tiny` does, run it to its end, and return it."""
    experiment = tiny(*args, **kwargs)
    experiment.run()
    return experiment


def newest_checkpoint(folder):
    return list(RunFolder(Path(folder)).checkpoints().values())[-1]


def assert_same(a, b, path="state"):
    """Assert that two nested structures of tensors and values are equal, bit for bit."""
    if isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, msg=path)
    elif isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_same(a[key], b[key], f"{path}.{key}")
    elif isinstance(a, list | tuple):
        assert isinstance(b, list | tuple), path
        assert len(a) == len(b), path
        for i, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    else:
        assert a == b, path


def weights(experiment):
    """Return a copy of each group's parameters."""
    return {
        group: [p.detach().clone() for p in loss.parameters()]
        for group, loss in experiment.losses.items()
    }


def assert_differ(a, b):
    """Assert that two results of `weights` differ in at least one parameter."""
    assert any(
        not torch.equal(x, y) for group in a for x, y in zip(a[group], b[group], strict=True)
    )


def scalars(folder):
    """Return the (step, value) points of each metric in a run's CSV logs."""
    files = Path(folder).glob("*/scalars/*.csv")
    rows = {file.stem: [line.split(",") for line in file.read_text().split()] for file in files}
    return {
        name: [(int(step), float(value)) for step, value in points] for name, points in rows.items()
    }


def json_points(folder):
    """Return the evaluations in a run's marl-eval JSON file."""
    (file,) = Path(folder).glob("*.json")
    data = json.loads(file.read_text())
    for _ in ("environment", "task", "algorithm", "seed"):
        (data,) = data.values()
    return data


def outcome(folder):
    """Return a finished run's checkpoint and logs, without its name and its timings."""
    state = read_checkpoint(newest_checkpoint(folder))
    own = state["benchmarl"]
    del own["name"], own["id"], own["config"], own["logger"]["sizes"], state["state"]["total_time"]
    del own["first_budget"]  # Like the config, it says how long the run was meant to be.
    logs = {
        name: [step for step, _ in points] if name.startswith("timers") else points
        for name, points in scalars(folder).items()
    }
    return {"checkpoint": state, "csv": logs, "json": json_points(folder)}


def contents(folder):
    """Return the bytes of every file under `folder`, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
