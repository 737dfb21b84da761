"""Print a digest of the weights after four iterations, for every algorithm, eager and compiled.

A change that must alter no result is checked by comparing the digests before and after it, on one
machine:

    python benchmarks/digests.py --output before.json
    python benchmarks/digests.py --compare before.json
"""

import argparse
import contextlib
import hashlib
import io
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig

SETTINGS = {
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
    "evaluation": False,
    "render": False,
    "loggers": [],
    "num_threads": 1,
}


def list_cases():
    """Return the keyword arguments of `train` for each case, by name."""
    cases = {name: {"algorithm": name} for name in algorithm_config_registry}
    for name in ("mappo", "masac", "ia2c"):
        cases[f"{name}-discrete"] = {"algorithm": name, "prefer_continuous_actions": False}
    for name in ("mappo", "masac", "maddpg", "qmix"):
        cases[f"{name}-gru"] = {"algorithm": name, "is_recurrent": True}
    for name in ("ippo", "iql"):
        cases[f"{name}-unshared"] = {"algorithm": name, "share_policy_params": False}
    cases["mappo-two-groups"] = {"algorithm": "mappo", "task": "vmas/simple_tag"}
    cases["mappo-opponent"] = cases["mappo-two-groups"] | {"opponents": {"adversary": "random"}}
    cases["mappo-normalized"] = {
        "algorithm": "mappo",
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    cases["iql-prioritized"] = {
        "algorithm": "iql",
        "off_policy_use_prioritized_replay_buffer": True,
    }
    return cases


def train(folder, algorithm, task="vmas/simple_spread", is_recurrent=False, **settings):
    if algorithm == "mappo_lagrangian":
        task = "vmas/balance"
        settings["cost"] = {"info": "pos_rew", "scale": -1.0, "budget": 0.0}
    if algorithm == "bc":
        train(folder, "ippo", record_to=f"{folder}/episodes", record_episodes=["training"])
        settings["offline_data"] = f"{folder}/episodes"
    task = task_config_registry[task].get_from_yaml()
    task.config["max_steps"] = 8
    model = GruConfig(hidden_size=8, mlp_num_cells=[8]) if is_recurrent else MlpConfig([8])
    config = ExperimentConfig(**SETTINGS, save_folder=folder, **settings)
    experiment = Experiment(task, algorithm_config_registry[algorithm](), model, 0, config)
    with contextlib.closing(experiment):
        while experiment.frames_left:
            experiment.step()
    return experiment


def digest_weights(experiment):
    digest = hashlib.sha256()
    for group, loss in sorted(experiment.losses.items()):
        for name, value in sorted(loss.state_dict().items()):
            if torch.is_tensor(value):
                digest.update(f"{group}.{name}".encode() + value.numpy().tobytes())
    return digest.hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="?", default="", help="regular expression for case names")
    parser.add_argument("--output", type=Path, help="write the digests to this JSON file")
    parser.add_argument("--compare", type=Path, help="exit with 1 if one differs from this file's")
    arguments = parser.parse_args()
    expected = json.loads(arguments.compare.read_bytes()) if arguments.compare else {}
    warnings.simplefilter("ignore")
    digests, different = {}, []
    for mode, compile_setting in (("eager", "never"), ("compiled", "always")):
        for case, settings in list_cases().items():
            name = f"{mode}/{case}"
            if not re.search(arguments.cases, name):
                continue
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
                digests[name] = digest_weights(train(folder, compile=compile_setting, **settings))
            if expected and digests[name] != expected.get(name):
                different.append(name)
            print(name, digests[name], flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(digests, indent=1), encoding="utf-8")
    if different:
        sys.exit(f"Different from {arguments.compare}: {', '.join(different)}")
    if expected:
        print(f"All {len(digests)} digests are equal.")


if __name__ == "__main__":
    main()
