"""SMAX (Rutherford et al. 2024) and Overcooked (Carroll et al. 2019) as tasks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from benchmarl.configuration.fields import check_value
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.grouped import GroupedTask
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.errors import ConfigError
from benchmarl.utils import DEVICE_TYPING


class _JaxMarlClass(GroupedTask):
    """A JaxMARL task, with discrete actions and the one group "agents"."""

    def _get_scenario(self) -> Any:
        """Return the cached `JaxScenario` for this config. The first call imports JAX."""
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Torch needs the GPU too.
        from benchmarl.environments.jaxmarl import scenarios

        try:
            return getattr(scenarios, f"make_{self.env_name()}")(**self.config)
        except TypeError as error:
            raise ConfigError(
                f"{self.env_name()} cannot run with this task config: {error}."
            ) from error

    def check_config(self) -> None:
        if "max_steps" in self.config:
            steps = self.config["max_steps"]
            self.config["max_steps"] = check_value("task.max_steps", steps, int, {"at_least": 1})

    def check_simulator(self) -> None:
        super().check_simulator()
        self._get_scenario()

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        scenario = self._get_scenario()
        from benchmarl.environments.jaxmarl import on_device
        from benchmarl.environments.jaxmarl.vector_env import JaxVectorEnv

        def make_env() -> EnvBase:
            place = torch.device(device)
            if (gpu := on_device.find_jax_gpu(place)) is not None:
                env = on_device.JaxDeviceEnv(scenario, num_envs, seed or 0, place, gpu)
                return on_device.JaxDeviceWrapper(env, device)
            if place.type == "cuda":
                warnings.warn(
                    f"JAX cannot use {place}, so each step of {self.env_name()} is copied to it. "
                    "Install JAX's CUDA build, or set experiment.sampling_device=cpu.",
                    stacklevel=1,
                )
            return VectorEnvWrapper(JaxVectorEnv(scenario, num_envs, seed or 0), device)

        return make_env

    def supports_continuous_actions(self) -> bool:
        return False

    def supports_discrete_actions(self) -> bool:
        return True

    def max_steps(self, env: EnvBase) -> int:
        return self._get_scenario().env.max_steps

    def has_render(self, env: EnvBase) -> bool:
        return False


class SmaxClass(_JaxMarlClass):
    """A SMAX battle against JaxMARL's heuristic enemy. It is judged by its win rate."""

    main_metric = "win_rate"

    def max_steps(self, env: EnvBase) -> int:
        return super().max_steps(env) + 1  # SMAX checks its limit before it counts the step.

    @staticmethod
    def measure_episodes(infos: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"win_rate": infos["battle_won"][:, 0]}

    @staticmethod
    def env_name() -> str:
        return "smax"


class OvercookedClass(_JaxMarlClass):
    """An Overcooked kitchen, in which two cooks share a reward for each soup that they deliver."""

    @staticmethod
    def env_name() -> str:
        return "overcooked"


class _SmaxMaps(Task):
    """The base of `SmaxTask`, whose member names are not valid identifiers."""

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return SmaxClass


_SMAX_MAPS = """3m 2s3z 3s5z 3s_vs_5z 5m_vs_6m 6h_vs_8z 10m_vs_11m 27m_vs_30m 3s5z_vs_3s6z
    smacv2_5_units smacv2_10_units smacv2_20_units"""
#: The SMAX maps. Most names begin with a digit, so look them up as in `SmaxTask["3M"]`.
SmaxTask: Any = _SmaxMaps("SmaxTask", _SMAX_MAPS.upper().split(), module=__name__)  # type: ignore[call-arg]


class OvercookedTask(Task):
    """The five classic Overcooked layouts. Their default options are in `conf/task/overcooked`."""

    ASYMM_ADVANTAGES = None
    COORD_RING = None
    COUNTER_CIRCUIT = None
    CRAMPED_ROOM = None
    FORCED_COORD = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return OvercookedClass
