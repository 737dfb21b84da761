"""bsuite's experiments as tasks. One run plays one setting, for bsuite's number of episodes."""

from __future__ import annotations

import functools
import socket
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

from torchrl.envs import EnvBase

from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import check_value
from benchmarl.environments.bsuite.vector_env import BsuiteVectorEnv
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.grouped import GroupedTask
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.errors import ConfigError, DownloadError
from benchmarl.ranks import count_ranks
from benchmarl.rng import mix_seeds
from benchmarl.storage import bsuite_logs
from benchmarl.utils import DEVICE_TYPING

DOWNLOAD_TIMEOUT_SECONDS = 30
# The longest episode, by the start of an experiment's name. bsuite's environments do not tell it.
_MAX_STEPS: dict[str, Callable[[Any], int]] = {
    "bandit": lambda _: 1,
    "cartpole": lambda _: 1001,
    "catch": lambda _: 9,
    "deep_sea": lambda setting: setting["size"],
    "discounting_chain": lambda _: 100,
    "memory_len": lambda setting: setting["memory_length"] + 1,
    "memory_size": lambda _: 3,
    "mnist": lambda _: 1,
    "mountain_car": lambda _: 1000,
    "umbrella_distract": lambda _: 20,
    "umbrella_length": lambda setting: setting["chain_length"],
}


class BsuiteClass(GroupedTask):
    """One setting of a bsuite experiment. Its one agent forms the group "agent"."""

    @staticmethod
    def env_name() -> str:
        return "bsuite"

    @property
    def bsuite_id(self) -> str:
        """bsuite's name for the experiment and its setting, such as "catch/0"."""
        return f"{self.name.lower()}/{self.config.get('setting') or 0}"

    @property
    def n_episodes(self) -> int:
        """The number of episodes that bsuite allows an agent."""
        return self._import_bsuite().sweep.EPISODES[self.bsuite_id]

    def list_sweep_variants(self) -> list[Self]:
        if self.config.get("setting") is not None:
            return [self]
        settings = range(self._count_settings())
        return [type(self)(self.name, {**self.config, "setting": index}) for index in settings]

    def check_config(self) -> None:
        if unknown := sorted(self.config.keys() - {"setting"}):
            raise ConfigError(
                f"A bsuite task has no option {unknown[0]}. Its only option is task.setting."
            )
        rules = {"at_least": 0, "at_most": self._count_settings() - 1}
        setting = check_value("task.setting", self.config.get("setting"), int | None, rules)
        self.config["setting"] = setting

    def check_simulator(self) -> None:
        super().check_simulator()
        if self.name.startswith("MNIST"):
            _download_mnist()

    def recommended_settings(self, config: ExperimentConfig, on_policy: bool) -> dict[str, Any]:
        n_envs = config.n_envs_per_worker(on_policy)
        # A sweep tells by the frames whether a shorter run has to be extended.
        episodes = (
            n_envs * config.max_n_iters
            if config.is_set("max_n_iters") and config.max_n_iters
            else self.n_episodes
        )
        settings: dict[str, Any] = {
            "experiment.episodes.enabled": True,
            "experiment.max_n_iters": self.n_episodes // n_envs,
            "experiment.max_n_frames": episodes * self._get_max_steps(),
            "experiment.evaluation": False,  # The score comes from the episodes of training.
        }
        if self._get_max_steps() == 1:
            settings["experiment.health.ignore"] = ["one_step_episodes"]
        return settings

    def check_settings(self, config: ExperimentConfig, on_policy: bool) -> None:
        allowance = f"bsuite allows {self.n_episodes:,} episodes on {self.name.lower()}"
        n_envs = config.n_envs_per_worker(on_policy)
        if count_ranks() > 1:
            raise ConfigError(
                "A bsuite run keeps one log, and so takes one process. Start it without torchrun."
            )
        if not config.episodes.enabled:
            raise ConfigError(f"{allowance}, so experiment.episodes.enabled has to be true.")
        if self.n_episodes % n_envs:
            divisors = (n for n in range(1, self.n_episodes + 1) if self.n_episodes % n == 0)
            raise ConfigError(
                f"{allowance}, which {n_envs} environments cannot share equally. Set experiment."
                f"{'on' if on_policy else 'off'}_policy_n_envs_per_worker="
                f"{min(divisors, key=lambda n: abs(n - n_envs))}."
            )
        if config.max_n_iters is None or config.max_n_iters * n_envs > self.n_episodes:
            raise ConfigError(
                f"{allowance}, so with {n_envs} environments experiment.max_n_iters can be at "
                f"most {self.n_episodes // n_envs:,}. It is {config.max_n_iters}."
            )
        if config.exclude_buffer_from_checkpoint and not on_policy:
            raise ConfigError(
                f"{allowance}, and refilling the replay buffer after a restore would take more. "
                "Set experiment.exclude_buffer_from_checkpoint=false."
            )

    def check_changed_settings(self, names: Collection[str]) -> None:
        for name in names:
            if name.startswith("task") or name.endswith("_n_envs_per_worker"):
                raise ConfigError(
                    f"A bsuite run cannot go on with another {name}, since its log would start "
                    "again. Keep that setting, or start a new run."
                )

    def write_results(self, env: EnvBase, folder: Path) -> None:
        bsuite_logs.write_log(folder, self.bsuite_id, env.base_env.vector_env.log.rows)

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        make_env = functools.partial(
            self._import_bsuite().load, self.name.lower(), self._get_setting()
        )
        # Equal settings are bsuite's repetitions, which must not play the same episodes.
        repetition = self._count_equal_settings_before()
        env_seed = mix_seeds(seed or 0, repetition) if repetition else seed or 0
        return lambda: VectorEnvWrapper(BsuiteVectorEnv(make_env, num_envs, env_seed), device)

    def supports_continuous_actions(self) -> bool:
        return False

    def supports_discrete_actions(self) -> bool:
        return True

    def max_steps(self, env: EnvBase) -> int:
        return self._get_max_steps()

    def has_render(self, env: EnvBase) -> bool:
        return False

    def _import_bsuite(self) -> Any:
        super().check_simulator()  # This says what to install.
        import bsuite

        return bsuite

    def _count_settings(self) -> int:
        return len(getattr(self._import_bsuite().sweep, self.name))

    def _count_equal_settings_before(self) -> int:
        sweep = self._import_bsuite().sweep
        earlier = getattr(sweep, self.name)[: self.config.get("setting") or 0]
        return [sweep.SETTINGS[each] for each in earlier].count(self._get_setting())

    def _get_setting(self) -> dict[str, Any]:
        return dict(self._import_bsuite().sweep.SETTINGS[self.bsuite_id])

    def _get_max_steps(self) -> int:
        (rule,) = (f for start, f in _MAX_STEPS.items() if self.name.lower().startswith(start))
        return rule(self._get_setting())


@functools.cache
def _download_mnist() -> None:
    """Let bsuite fetch MNIST now, so that no two workers write its files at once."""
    from bsuite.utils import datasets

    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # bsuite itself would wait forever.
    try:
        datasets.load_mnist()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DownloadError(
            f"bsuite could not download or read MNIST ({error}). Put its four .gz files into "
            "/tmp/mnist, where bsuite keeps them, and delete any that are damaged."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


class BsuiteTask(Task):
    """bsuite's experiments. Their default options are in `conf/task/bsuite`."""

    BANDIT = None
    BANDIT_NOISE = None
    BANDIT_SCALE = None
    CARTPOLE = None
    CARTPOLE_NOISE = None
    CARTPOLE_SCALE = None
    CARTPOLE_SWINGUP = None
    CATCH = None
    CATCH_NOISE = None
    CATCH_SCALE = None
    DEEP_SEA = None
    DEEP_SEA_STOCHASTIC = None
    DISCOUNTING_CHAIN = None
    MEMORY_LEN = None
    MEMORY_SIZE = None
    MNIST = None
    MNIST_NOISE = None
    MNIST_SCALE = None
    MOUNTAIN_CAR = None
    MOUNTAIN_CAR_NOISE = None
    MOUNTAIN_CAR_SCALE = None
    UMBRELLA_DISTRACT = None
    UMBRELLA_LENGTH = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return BsuiteClass
