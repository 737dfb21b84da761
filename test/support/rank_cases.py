"""What the tests of data-parallel training run on every rank. See `ranks.run_on_ranks`."""

import contextlib
import dataclasses
import datetime
import functools
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import unittest.mock
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrl.envs import VecNormV2

from benchmarl.algorithms import Extension, MappoConfig, algorithm_config_registry
from benchmarl.algorithms.common import AGENT_MASK
from benchmarl.algorithms.mappo import Mappo
from benchmarl.callbacks import Callback
from benchmarl.distributed import shared_memory
from benchmarl.distributed.process_group import join_ranks
from benchmarl.environments import VmasClass, from_pettingzoo, task_config_registry
from benchmarl.errors import ConfigError, DivergedError, RankError
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig
from benchmarl.storage.checkpoint import compute_digest
from benchmarl.tensordict_utils import flatten_tensors
from benchmarl.torch_internals import FastDispatchMode
from support.env_toys import ComeAndGo, Toy, WaitsByMask
from support.extension_toys import SurprisedMappoConfig
from support.helpers import LEARNERS, assert_differ, assert_same, outcome, tiny, weights
from support.toy_learning import gap_closed, start_game

CASES = {}
GRU = GruConfig(hidden_size=8, mlp_num_cells=[8])
QUIET = {"evaluation": False, "loggers": []}


def case(function):
    CASES[function.__name__] = function
    return function


def add_cases(function, table):
    for name, make_arguments in table.items():
        CASES[f"{function.__name__}-{name}"] = functools.partial(function, make_arguments)


def absent(continuous=False):
    """Return a task in which agents come and go, so that the ranks' masks have unequal counts."""
    return from_pettingzoo(functools.partial(ComeAndGo, continuous=continuous))


@case
def exchange():
    """Gather many kinds of tensor, while now one rank and now another lags behind."""
    ranks, shapes = (
        join_ranks(),
        [(), (0,), (3, 5), (100_001,), (shared_memory.MAX_BYTES // 4 + 1,)],
    )
    kinds = [*itertools.product(shapes, (torch.uint8, torch.float32, torch.int64))]
    kinds += [((1000,), torch.float32)] * 300

    def make(step, rank):
        shape, dtype = kinds[step]
        generator = torch.Generator().manual_seed(step * ranks.size + rank)
        return torch.randint(100, shape, generator=generator, dtype=dtype).t()

    gathered = []  # They are compared last, since later exchanges must not overwrite them.
    for step in range(len(kinds)):
        time.sleep(0.01 * (step % 7 == ranks.rank))
        gathered.append(ranks.gather(make(step, ranks.rank)))
    for step, parts in enumerate(gathered):
        assert torch.equal(parts, torch.stack([make(step, rank) for rank in range(ranks.size)]))
    return len(gathered)


@case
def lose_shared_memory():
    """Connect while one rank cannot, and then wait for a rank that does not come."""
    ranks = join_ranks()
    for owner, name in ((os, "memfd_create"), (shared_memory, "_map_slots")):
        with pytest.MonkeyPatch.context() as patch:
            if ranks.rank == 1:
                patch.setattr(owner, name, unittest.mock.Mock(side_effect=PermissionError))
            assert shared_memory.SharedMemory.connect(ranks) is None
    memory = shared_memory.SharedMemory.connect(ranks)
    if ranks.rank == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared_memory, "default_pg_timeout", datetime.timedelta(seconds=0.01))
            with pytest.raises(ConnectionError, match="A rank is lost"):
                memory.gather(torch.zeros(1))
    return ranks.gather_values(ranks.rank)


# Gradients.


class Noise(FastDispatchMode):
    """Records the normal numbers that are drawn, or replaces them with those `given`."""

    def __init__(self, given=None):
        super().__init__()
        self.drawn, self.given = [], given

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in op.tags:
            if self.given is not None:
                result.copy_(self.given[len(self.drawn)])
            self.drawn.append(result.clone())
        return result


def gradient(make_arguments):
    """Compare the ranks' gradient with that of one process, on the same minibatches and noise."""
    sizes = {"on_policy_minibatch_size": 12, "on_policy_collected_frames_per_batch": 24}
    run = tiny(**QUIET | sizes | {"off_policy_train_batch_size": 12} | make_arguments())
    errors, has_unequal_counts, drawn = [], False, []
    with contextlib.closing(run):
        run.step()
        run.step()
        torch.manual_seed(0)  # All ranks draw the same minibatches.
        for group, learner in run.learners.items():
            learner.minibatches.start_round()
            for _ in range(3):
                minibatch, update = next(learner.minibatches), learner.update
                update.compute_divided(minibatch)  # Tracing would draw too.
                with Noise() as counter:
                    update.eager_gradients(minibatch.gather())
                with Noise() as noise:
                    divided = update.compute_divided(minibatch)
                drawn = noise.drawn[len(noise.drawn) - len(counter.drawn) :]
                joined = [
                    torch.cat(list(join_ranks().gather(own)), _find_sample_dim(own, like))
                    for own, like in zip(drawn, counter.drawn, strict=True)
                ]
                with Noise(joined):
                    whole = update.eager_gradients(minibatch.gather())
                pairs = [*zip(divided.gradients, whole.gradients, strict=True)]
                pairs += [(divided.td_errors[key], each) for key, each in whole.td_errors.items()]
                checked = [
                    k for k in whole.values if k.startswith(("loss", "grad_", "kl_", "mean_"))
                ]
                pairs += [(divided.values[key], whole.values[key]) for key in checked]
                errors += [_compare(a, b) for a, b in pairs if b is not None]
                if (mask := minibatch.gather().get((group, AGENT_MASK), None)) is not None:
                    has_unequal_counts |= len({int(x.sum()) for x in mask.chunk(run.n_ranks)}) > 1
        return {
            "error": max(errors),
            "has_unequal_counts": has_unequal_counts,
            "noise": compute_digest(drawn) if drawn else None,
            "weights": compute_digest(weights(run)),
            "report": run.compile_report(),
        }


def _find_sample_dim(share, whole):
    return next(dim for dim, size in enumerate(share.shape) if size != whole.shape[dim])


def _compare(actual, expected):
    """Return the largest difference, relative to the largest entry if that is above 1."""
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))


def _arguments(task, algorithm, **config):
    return lambda: {"task": task() if callable(task) else task, "algorithm": algorithm, **config}


_CONTINUOUS = functools.partial(absent, continuous=True)
_PRIORITIZED = {"off_policy_use_prioritized_replay_buffer": True}
GRADIENTS = {
    **{name: _arguments("simple_spread", name) for name in LEARNERS},
    "sable": _arguments("simple_spread", "sable", sequence_length=3, lr=5e-4),
    "mappo-masked": _arguments(_CONTINUOUS, MappoConfig(entropy_coef=0.1)),
    "masac-masked": _arguments(_CONTINUOUS, "masac"),
    "qmix-masked": _arguments(absent, "qmix", **_PRIORITIZED),
    "iql-masked": _arguments(absent, "iql", **_PRIORITIZED),
    "mappo-masked-compiled": _arguments(absent, "mappo", compile="always"),
    "masac-masked-compiled": _arguments(_CONTINUOUS, "masac", compile="always"),
    "qmix-masked-compiled": _arguments(absent, "qmix", compile="always", **_PRIORITIZED),
    "extension-masked": _arguments(absent, SurprisedMappoConfig()),
    "gru-masked": _arguments(absent, "qmix", model=GRU, sequence_length=3, burn_in=1),
}
add_cases(gradient, GRADIENTS)
add_cases(gradient, {"of-three": _arguments(absent, "mappo", on_policy_n_envs_per_worker=3)})


# Whole runs, which one process then repeats on the same batches.


class HandWrittenMeans(Mappo):
    """Its loss has a masked mean and a standardization, both written without our helpers."""

    def process_minibatch(self, group, minibatch):
        advantage, mask = minibatch[group, "advantage"], minibatch[group, "mask"].unsqueeze(-1)
        mean = (advantage * mask).sum() / mask.sum()
        return minibatch.copy().set((group, "advantage"), advantage - mean)


@dataclasses.dataclass
class HandWrittenMeansConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return HandWrittenMeans


class SharedBatches(Callback):
    """Saves the batches of several ranks, and gives them to a run on one."""

    def on_batch_collected(self, batch):
        path = Path(f"batch_{self.experiment.n_iters_performed}.pt")
        if self.experiment.n_ranks == 1:
            for key, tensor in torch.load(path, weights_only=True).items():
                batch[key] = tensor
        elif self.experiment.rank == 0:
            torch.save(flatten_tensors(batch), path)

    def on_train_end(self, training_td, group):
        self.n_updates = [*getattr(self, "n_updates", []), len(training_td)]


def same_method(make_arguments):
    """Train on `SharedBatches`, and save what was learned under the number of ranks."""
    # Adam's steps are as large for a gradient that is only rounding as for any other.
    settings = QUIET | {"optimizer_class": torch.optim.SGD, "lr": 0.05} | make_arguments()
    messages = io.StringIO()
    with contextlib.redirect_stderr(messages):
        run = tiny(**settings, callbacks=[SharedBatches()])
        before = weights(run)
        run.run()
    assert_differ(before, weights(run))
    learned = [run.losses["agent"], run.policy, run.learners["agent"].extensions.modules]
    state = [{k: v for k, v in x.state_dict().items() if torch.is_tensor(v)} for x in learned]
    if run.rank == 0:
        torch.save(state, f"learned_on_{run.n_ranks}.pt")
    return {"n_updates": run.callbacks[0].n_updates, "messages": messages.getvalue()}


_NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
_STANDARDIZED_PPO = MappoConfig(normalize_advantages=True, normalize_values=True, target_kl=1e-4)
SAME_METHOD = {
    "mappo": _arguments(absent, _STANDARDIZED_PPO, on_policy_n_minibatch_iters=6, **_NORMALIZED),
    "masac": _arguments(absent, "masac", **_NORMALIZED),
    "qmix": _arguments(absent, "qmix", **_PRIORITIZED, **_NORMALIZED),
    "turns": _arguments(lambda: from_pettingzoo(WaitsByMask), "iql"),
    "happo": _arguments(absent, "happo"),
    "extension": _arguments(absent, SurprisedMappoConfig()),
    "hand-written": _arguments(absent, HandWrittenMeansConfig()),
    "batch-standardized": _arguments(absent, "iql", rewards={"standardize": "batch"}),
}
add_cases(same_method, SAME_METHOD)


# Learning.

LEARNING = {"mappo": "meeting", "masac": "meeting", "qmix": "masked"}


def learn(name, seed):
    config = algorithm_config_registry[name](**{"alpha_init": 0.1} if name == "masac" else {})
    with contextlib.closing(start_game(LEARNING[name], config, seed, gamma=0.5)) as run:
        return gap_closed(run, iterations=7 if name == "qmix" else 20)


for _name in LEARNING:
    CASES[f"learn-{_name}"] = lambda name=_name: [learn(name, seed) for seed in range(3)]


# Saving and restoring.


def restore(make_arguments):
    """Check that a run resumed from a copy halfway ends with the bits of the straight one."""
    ranks = join_ranks()
    run = tiny(**make_arguments(), run_name="straight")
    run.step()
    run.step()
    run.save_checkpoint()
    if run.rank == 0:
        shutil.copytree("straight", "half")
        shutil.copytree("straight", "resumed")
    at_half = weights(run)
    run.run()
    assert_differ(at_half, weights(run))
    ranks.any(False)
    factory = ComeAndGo if run.environment_name == "pettingzoo" else None
    resumed = Experiment.reload_from_file("resumed", factory=factory)
    resumed.run()
    ranks.any(False)
    assert_same(weights(run), weights(resumed))
    assert_same(outcome("straight"), outcome("resumed"))
    return resumed.results.last_evaluation.mean_return


_EPISODES = {"enabled": True, "batch_size": 2, "buffer_size": 8}
RESTORES = {
    "mappo": _arguments("balance", "mappo", **_NORMALIZED),
    "masac-disk": _arguments("balance", "masac", buffer_device="disk"),
    "qmix-pettingzoo": _arguments(lambda: from_pettingzoo(ComeAndGo), "qmix", **_PRIORITIZED),
    "episodes": _arguments("games/memory", "iql", model=GRU, episodes=_EPISODES),
    "self-play": _arguments("simple_tag", "ippo", self_play=True, self_play_interval=12),
    "mappo-compiled": _arguments("balance", "mappo", compile="always"),
    "masac-compiled": _arguments(lambda: from_pettingzoo(ComeAndGo), "masac", compile="always"),
}
add_cases(restore, RESTORES)


@case
def repeat_iteration():
    """Check that an iteration has the same bits again after `load_state_dict`."""
    with contextlib.closing(tiny("balance", "masac", **QUIET)) as run:
        run.step()
        state = run.state_dict()
        run.step()
        first = weights(run)
        run.load_state_dict(state)
        run.step()
        return [compute_digest(each) for each in (first, weights(run))]


@case
def save_after_episodes():
    """Return the largest episode id before the checkpoint."""
    with contextlib.closing(tiny(run_name="saved", **QUIET)) as run:
        batches = [run.collector.collect()["collector", "traj_ids"].max() for _ in range(6)]
        run.save_checkpoint()
    return int(max(batches))


@case
def start_child():
    join_ranks()
    code = "from benchmarl.ranks import *; print(get_rank(), count_ranks())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@case
def continue_one_process():
    """Continue the run that a single process has left in ../alone."""
    messages = io.StringIO()
    with contextlib.redirect_stderr(messages):
        run = Experiment.reload_from_file("../alone", {"max_n_iters": 4}, [])
        stored = len(run.replay_buffers["agents"])
        run.run()
    streams = join_ranks().gather(run.collector.state_dict()["stream"]["torch_cpu"])
    assert not torch.equal(*streams)
    return {"messages": messages.getvalue(), "stored": stored, "frames": run.total_frames}


@case
def collect():
    class Starts(Callback):
        def on_episode_start(self, step, env_index):
            starts.append([env_index, int(step["collector", "traj_ids"])])

    starts, sizes = (
        [],
        {"on_policy_n_envs_per_worker": 4, "on_policy_collected_frames_per_batch": 24},
    )
    run = tiny(callbacks=[Starts()], record_to="episodes", record_episodes=["training"], **sizes)
    run.step()
    run.step()
    first = run.collector.collect()["agents", "observation"][:, 0]
    run.close()
    n_different = len(first.unique(dim=0))
    return {"own": run.collector.env.batch_size[0], "different": n_different, "starts": starts}


@case
def learn_offline():
    """Learn from what `collect` has recorded."""
    run = tiny(algorithm="bc", offline_data="../collect/episodes", **QUIET)
    before = weights(run)
    run.run()
    assert_differ(before, weights(run))
    return compute_digest(weights(run))


@case
def whole_episodes():
    class Longer(Toy):
        def reset(self, seed=None, options=None):
            self.length = 3 + 2 * int(os.environ["RANK"])
            return super().reset(seed, options)

    run = tiny(from_pettingzoo(Longer, max_steps=8), episodes={"enabled": True}, **QUIET)
    with contextlib.closing(run):
        batch = run.collector.collect()
        run.step()
    return {
        "ids": batch["collector", "traj_ids"][0].tolist(),
        "times": batch["agent", "observation"][0, :, 0, 0].tolist(),
        "frames": run.total_frames,
    }


# Decisions.


class OnLastRank(Callback):
    """Acts after the second iteration, on the last rank alone."""

    def __init__(self, action):
        self.action = action

    def on_iteration_end(self, metrics):
        run = self.experiment
        if run.rank == run.n_ranks - 1 and run.n_iters_performed == 1:
            if self.action == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)
            elif self.action == "clock":
                run.config.checkpoint_seconds = 1e-9
            elif self.action == "drift":
                next(run.losses["agents"].parameters()).data.add_(1e-6)
            else:
                getattr(run, self.action)()


def decide(action):
    run, ending = tiny(callbacks=[OnLastRank(action)], keep_checkpoints_num=9, **QUIET), None
    try:
        run.run()
    except (SystemExit, RankError) as error:
        ending = str(error)
    saved = sorted(int(path.stem.split("_")[1]) for path in run.folder_name.glob("checkpoints/*"))
    return {"frames": run.total_frames, "saved": saved, "ending": ending}


add_cases(decide, {name: name for name in ("stop", "save_checkpoint", "clock", "signal", "drift")})


class SpoilsLastShare(Extension):
    """Its loss is NaN for the second rank's environment, which one rank's share may lack."""

    def __init__(self, algorithm, group):
        super().__init__(algorithm, group)
        self.weight = nn.Parameter(torch.ones(()))

    def extra_loss(self, minibatch):
        return self.weight / (minibatch["collector", "traj_ids"] - 1)


@case
def diverge():
    config = dataclasses.make_dataclass(
        "SpoiledConfig", [], bases=(MappoConfig,), namespace={"extensions": (SpoilsLastShare,)}
    )
    with pytest.raises(DivergedError) as caught:
        tiny(algorithm=config(), on_policy_minibatch_size=2, **QUIET).run()
    return str(caught.value)


# Refusals.


class NormalizingTask(VmasClass):
    def get_env_transforms(self, env):
        return [VecNormV2(in_keys=[("agents", "observation")])]


def refuse(make_arguments):
    with pytest.raises((ConfigError, RankError)) as caught:
        tiny(**QUIET | make_arguments()).run()
    return str(caught.value)


def _normalizing_task():
    return NormalizingTask("balance", task_config_registry["vmas/balance"].get_from_yaml().config)


REFUSALS = {
    "envs": _arguments("balance", "mappo", on_policy_n_envs_per_worker=3),
    "minibatch": _arguments("balance", "iql", off_policy_train_batch_size=7),
    "sequences": _arguments("balance", "iql", model=GRU, off_policy_train_batch_size=18),
    "seeds": lambda: {"seed": int(os.environ["RANK"])},
    "gradients": _arguments("balance", "mappo", collect_with_grad=True),
    "vecnorm": _arguments(_normalizing_task, "mappo"),
}
add_cases(refuse, REFUSALS)


class LosesRank(Callback):
    """Kills rank 1 while rank 0 is busy for good, or freezes it while rank 0 waits for it."""

    def __init__(self, how):
        self.how = how

    def on_batch_collected(self, batch):
        if self.experiment.rank == 1:
            Path("lost").write_text(str(time.time()))
            os.kill(os.getpid(), signal.Signals[self.how])
        elif self.how == "SIGKILL":
            time.sleep(3600)
