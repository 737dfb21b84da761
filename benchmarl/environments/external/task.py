"""The task `external/own`, which consists of declared spaces and has no simulator."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Self

from torchrl.envs import EnvBase

from benchmarl.configuration.fields import check_value, is_folder_name, read_yaml
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.grouped import GroupedTask
from benchmarl.environments.vector.buffers import Fields
from benchmarl.environments.vector.specs import VectorEnvSpec
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.utils import DEVICE_TYPING


class ExternalClass(GroupedTask):
    """A task that clients play through the run's server. The run never calls its environment.

    The option "spaces" is the path of a spaces file, or its content as a dict. Checking the task
    replaces a path with the content, so that a checkpoint does not depend on the file.
    """

    _carried: Fields | None = None  # It is no option, since it follows from the run's model.

    def with_carried_state(self, fields: Fields) -> Self:
        """Return a copy whose environments also play back these parts of a policy's state."""
        task = copy.copy(self)
        task._carried = fields
        return task

    def check_config(self) -> None:
        defaults = read_yaml(None, "task/external/own")
        for key in self.config.keys() - defaults.keys():
            raise ConfigError(f"The task has no option {key!r}. {suggest_nearest(key, defaults)}")
        config = self.config = defaults | self.config
        if config["spaces"] is None:
            raise ConfigError(
                "The task external/own needs task.spaces=FILE, which declares groups and spaces."
            )
        if isinstance(config["spaces"], str | os.PathLike):
            config["spaces"] = read_yaml(os.path.expanduser(config["spaces"]))
        check_value("task.max_steps", config["max_steps"], int, {"at_least": 1})
        check_value("task.flatten", config["flatten"], bool, {})
        if (name := check_value("task.name", config["name"], str | None, {})) is not None:
            if not is_folder_name(name):
                raise ConfigError(f"task.name is {name!r}, but must be fit for a folder's name.")
            self.name = name.upper()
        self.make_spec()

    def make_spec(self) -> VectorEnvSpec:
        """Return the groups and spaces that the task declares."""
        from benchmarl.environments.external.spaces import make_env_spec

        if not isinstance(self.config.get("spaces"), dict) or "flatten" not in self.config:
            self.check_config()
        return make_env_spec(self.config["spaces"], name=self.name, flatten=self.config["flatten"])

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        from benchmarl.environments.external.playback import Playback

        spec = self.make_spec()
        return lambda: VectorEnvWrapper(Playback(spec, num_envs, self._carried or {}), device)

    def supports_continuous_actions(self) -> bool:
        return not all(group.actions.choices for group in self.make_spec().groups)

    def supports_discrete_actions(self) -> bool:
        return any(group.actions.choices for group in self.make_spec().groups)

    def max_steps(self, env: EnvBase) -> int:
        return self.config["max_steps"]

    def has_render(self, env: EnvBase) -> bool:
        return False

    def action_choices(self, env: EnvBase) -> dict[str, list[int]]:
        return env.env_spec.get_action_choices()

    @staticmethod
    def env_name() -> str:
        return "external"


class ExternalTask(Task):
    """The entry `task=external/own`, whose `spaces` option names the file of groups and spaces."""

    OWN = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return ExternalClass
