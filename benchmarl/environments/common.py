"""The base classes of tasks: `TaskClass` builds an environment, and `Task` lists a suite."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase, RewardSum, Transform

from benchmarl.configuration.fields import PathLike, read_yaml
from benchmarl.environments.infos import average_final_infos
from benchmarl.errors import ConfigError
from benchmarl.main_metric import RETURN
from benchmarl.utils import DEVICE_TYPING

if TYPE_CHECKING:
    from benchmarl.configuration.experiment import ExperimentConfig

#: What makes a user's environment: a callable, its dotted path, or a Gymnasium id.
Factory = Callable[..., Any] | str


class RenderContext(Protocol):
    """What `TaskClass.render_callback` can rely on. At run time it is the whole `Experiment`."""

    @property
    def task(self) -> TaskClass:
        """The task that is being evaluated."""

    @property
    def total_frames(self) -> int:
        """The number of frames that have been collected so far."""


class TaskClass(abc.ABC):
    """A task: a name, a config, and methods that build and describe its TorchRL environment.

    Subclass this to train on a TorchRL environment of your own. A VMAS scenario, or a PettingZoo
    or Gymnasium environment, needs no subclass: see `from_vmas`, `from_pettingzoo` and
    `from_gymnasium`.

    Agents are arranged in *groups*. The agents of a group have the same spaces, and their values
    are stacked under the group's name, as in `(group, "observation")` of shape
    `[n_agents, n_features]`. All specs that the methods return are *unbatched*: they describe one
    environment, however many `get_env_fun` was asked for.

    Two tasks are equal if their names and configs are equal.

    Args:
        name: The task's name in upper case, such as "BALANCE". Results use it in lower case.
        config: The task's options, which usually become keyword arguments of the environment.
            None is the same as an empty dict.

    Attributes:
        name: The task's name.
        config: The task's options as a plain dict. Edit it before you create an `Experiment`.
        main_metric: What policies are judged by, where higher is better: in the progress line,
            the choice of the best policy, the final result and reports. It is "return" for the
            mean over agents, "summed_return" for the sum, or a name from `measure_episodes`,
            such as "success". A subclass sets it as a class attribute or a property.

    Example:
        >>> from benchmarl.environments import VmasTask
        >>> task = VmasTask.BALANCE.get_from_yaml()
        >>> task.config["n_agents"] = 3
        >>> env = task.get_env_fun(num_envs=8, continuous_actions=True, seed=0, device="cpu")()
        >>> task.observation_spec(env)["agents", "observation"].shape
        torch.Size([3, 16])
    """

    main_metric: str = RETURN

    def __init__(self, name: str, config: dict[str, Any] | None):
        self.name = name
        self.config = {} if config is None else config

    @abc.abstractmethod
    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        """Return a function that takes no arguments and creates a new environment.

        Args:
            num_envs: The batch size of the environment. An environment that cannot be batched
                ignores this and has an empty batch size; the run then creates `num_envs` of them.
            continuous_actions: Whether actions are to be continuous and not discrete. Only a
                type that the task says it supports is asked for.
            seed: The seed of the environment.
            device: The device of the environment's tensors.

        Returns:
            A factory of TorchRL environments. It is called several times in a run.
        """

    @abc.abstractmethod
    def supports_continuous_actions(self) -> bool:
        """Return whether the environment can be created with continuous actions."""

    @abc.abstractmethod
    def supports_discrete_actions(self) -> bool:
        """Return whether the environment can be created with discrete actions."""

    @abc.abstractmethod
    def max_steps(self, env: EnvBase) -> int:
        """Return the length of the longest episode. Evaluation stops after this many steps.

        Args:
            env: An environment made by `get_env_fun`.
        """

    @abc.abstractmethod
    def has_render(self, env: EnvBase) -> bool:
        """Return whether `render_callback` can draw the environment, so that videos can be made.

        Args:
            env: An environment made by `get_env_fun`.
        """

    @abc.abstractmethod
    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        """Return the names of the agents in each group.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A dict such as `{"agents": ["agent_0", "agent_1"]}`. Each list is in the order of the
            agent dimension of its group's tensors.
        """

    @abc.abstractmethod
    def observation_spec(self, env: EnvBase) -> Composite:
        """Return the spec of the policies' inputs.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A `Composite` with a `Composite` of shape `[n_agents]` for each group. That holds
            "observation", as one leaf or as nested leaves, each of shape `[n_agents, ...]`.
            Leave out infos, action masks and the global state, or the policies would read them.
        """

    @abc.abstractmethod
    def action_spec(self, env: EnvBase) -> Composite:
        """Return the spec of the actions.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A `Composite` whose only leaves are `(group, "action")`. A continuous action has the
            shape `[n_agents, action_size]`, and a discrete one is an index of shape `[n_agents]`.
        """

    @abc.abstractmethod
    def state_spec(self, env: EnvBase) -> Composite | None:
        """Return the spec of the global state, which centralized critics and mixers read.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A `Composite` with one leaf, usually "state", that has no agent dimension. With None,
            centralized critics read the observations of all agents in their group instead.
        """

    @abc.abstractmethod
    def info_spec(self, env: EnvBase) -> Composite | None:
        """Return the spec of the values that are logged and not trained on.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A `Composite` with leaves under `(group, "info")` or "info", or None if there are none.
        """

    @abc.abstractmethod
    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        """Return the spec of the masks that are true for the legal discrete actions.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            A `Composite` whose only leaves are boolean `(group, "action_mask")` of shape
            `[n_agents, n_actions]`, or None if every action is always legal.
        """

    @staticmethod
    @abc.abstractmethod
    def env_name() -> str:
        """Return the name of the suite, such as "vmas". It is also its folder in `conf/task`."""

    def check_config(self) -> None:
        """Validate `config` before anything is built. By default every config is accepted.

        Raises:
            ConfigError: If the config cannot work.
        """
        return

    def check_simulator(self) -> None:
        """Validate what needs the simulator's package, after `check_config`.

        Raises:
            MissingPackageError: If the simulator is not installed.
            ConfigError: If the simulator rejects the config.
        """
        return

    def recommended_settings(self, config: ExperimentConfig, on_policy: bool) -> dict[str, Any]:
        """Return values by dotted name, such as a budget, for fields that the user has not set.

        Args:
            config: The run's settings, with the preset's and the algorithm's values.
            on_policy: Whether the algorithm is on-policy.
        """
        return {}

    def check_settings(self, config: ExperimentConfig, on_policy: bool) -> None:
        """Validate the run's settings, once presets and recommendations have been applied.

        Args:
            config: The run's settings.
            on_policy: Whether the algorithm is on-policy.

        Raises:
            ConfigError: If the task cannot be trained with them.
        """
        return

    def check_changed_settings(self, names: Collection[str]) -> None:
        """Validate that a saved run can go on, although some of its settings have changed.

        Args:
            names: The dotted names of those settings, such as "experiment.lr".

        Raises:
            ConfigError: If it cannot.
        """
        return

    def list_sweep_variants(self) -> list[Self]:
        """Return the tasks that a sweep trains on in place of this one, by default itself."""
        return [self]

    def write_results(self, env: EnvBase, folder: Path) -> None:
        """Write files of the task's own. This is called whenever the run writes its status.

        Args:
            env: The training environment.
            folder: The run's folder.
        """
        return

    def check_env(self, env: EnvBase) -> None:
        """Validate what only shows in a running environment.

        Args:
            env: A spare environment, which may be stepped. The run does not use it afterwards.

        Raises:
            ConfigError: If the environment cannot run with this config.
        """
        return

    def action_choices(self, env: EnvBase) -> dict[str, list[int]]:
        """Describe the action vectors that have discrete components.

        A large `MultiDiscrete` space, or a mix of discrete and continuous spaces, becomes one
        float vector: an index for each discrete component, followed by the continuous components.

        Args:
            env: An environment made by `get_env_fun`.

        Returns:
            For each group with such an action, the number of values of each discrete component.
        """
        return {}

    def with_workers(self, n_workers: int) -> Self:
        """Return a task whose batched environment steps in worker processes, if it is able to.

        Args:
            n_workers: The number of processes. With 0, the main process steps the environment.
        """
        return self

    def get_defining_objects(self) -> dict[str, Any]:
        """Return, by name, the objects outside `config` that define the task, such as a factory.

        They take part in telling the runs of a sweep apart, and in detecting changed code.
        """
        return {}

    @classmethod
    def from_checkpoint(cls, name: str, config: dict[str, Any], factory: Factory | None) -> Self:
        """Rebuild the task of a saved run.

        Args:
            name: The saved name.
            config: The saved config. A checkpoint may come from anyone, so never import or call
                something just because this names it.
            factory: The environment factory that the user passed when reloading, if any.

        Raises:
            ConfigError: If a factory is given for a task that does not use one.
        """
        if factory is not None:
            raise ConfigError(
                f"The run's task, {name.lower()}, takes no factory. Reload the run without one."
            )
        return cls(name, config)

    @staticmethod
    def measure_episodes(infos: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Compute the metrics of finished episodes, for the logs, evaluations and reports.

        By default each info is a metric, whose value is the mean over the agents.

        Args:
            infos: Each scalar info at the episodes' last steps, as floats of shape
                `[episodes, n_agents]`. An info of the whole environment has one column.

        Returns:
            Tensors of shape `[episodes]`, by name. NaN marks an episode without a value.
        """
        return {name: values.nanmean(-1) for name, values in infos.items()}

    @classmethod
    def log_info(cls, batch: TensorDictBase) -> dict[str, float]:
        """Compute extra metrics from a collected batch.

        By default these are the means of `measure_episodes`, which are logged in any case.

        Args:
            batch: The frames of one iteration, of shape `[n_envs, time]`.

        Returns:
            The values to log, by a name such as "collection/info/win_rate".
        """
        return average_final_infos(batch, cls.measure_episodes)

    def get_reward_sum_transform(self, env: EnvBase) -> Transform:
        """Return the transform that sums each reward over the episode into "episode_reward".

        Args:
            env: An environment made by `get_env_fun`.
        """
        # Only the root's done ends an episode.
        return RewardSum(reset_keys=["_reset"] * len(env.reward_keys))

    def get_env_transforms(self, env: EnvBase) -> list[Transform]:
        """Return new TorchRL transforms to apply to an environment, in training and evaluation.

        The spec methods are given the transformed environment.

        Args:
            env: An environment made by `get_env_fun`.
        """
        return []

    def get_replay_buffer_transforms(self, env: EnvBase, group: str) -> list[Transform]:
        """Return new TorchRL transforms for the replay buffer of one group.

        Args:
            env: An environment made by `get_env_fun`.
            group: The name of the group whose buffer is being built.
        """
        return []

    @staticmethod
    def render_callback(
        experiment: RenderContext, env: EnvBase, data: TensorDictBase
    ) -> torch.Tensor:
        """Draw one frame of an evaluation video.

        Args:
            experiment: The running experiment.
            env: The evaluation environment.
            data: The current step, of shape `[n_envs]`.

        Returns:
            An RGB image of shape `[height, width, 3]`, as a tensor or a NumPy array.
        """
        return env.render(mode="rgb_array")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TaskClass):
            return NotImplemented
        return (self.name, self.config) == (other.name, other.config)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}(config={self.config})"


class Task(enum.Enum):
    """An enum of the tasks in one suite. A member creates a `TaskClass` with its config.

    A member is only a name. Call `get_from_yaml` or `get_task` on it to get the task that an
    `Experiment` takes. To define a suite, assign None to an upper-case name for each task, and
    override `associated_class`.

    Example:
        >>> from benchmarl.environments import Task, VmasClass
        >>> class MyTask(Task):
        ...     BALANCE = None
        ...
        ...     @staticmethod
        ...     def associated_class():
        ...         return VmasClass
        >>> MyTask.BALANCE.get_task({"max_steps": 50})
        VmasClass.BALANCE(config={'max_steps': 50})
    """

    def __new__(cls, *_: Any) -> Task:
        member = object.__new__(cls)
        member._value_ = len(cls.__members__) + 1  # Equal values would make members aliases.
        return member

    @staticmethod
    def associated_class() -> type[TaskClass]:
        """Return the `TaskClass` subclass that implements every task of this suite."""
        raise NotImplementedError("A Task enum must define associated_class().")

    @classmethod
    def env_name(cls) -> str:
        """Return the name of the suite, such as "vmas"."""
        return cls.associated_class().env_name()

    def get_from_yaml(self, path: PathLike | None = None) -> TaskClass:
        """Create the task with a config from a YAML file.

        Args:
            path: The file to read. By default it is the packaged `conf/task/<suite>/<task>.yaml`.

        Returns:
            A new task, whose `config` you may edit.

        Raises:
            ConfigError: If the file is missing, or does not hold a YAML mapping.
        """
        return self.get_task(read_yaml(path, f"task/{self.env_name()}/{self.name.lower()}"))

    def get_task(self, config: dict[str, Any] | None = None) -> TaskClass:
        """Create the task with a config from a dict.

        Args:
            config: The whole config. It replaces the defaults and is not merged with them. With
                None, the packaged defaults are used.

        Returns:
            A new task.
        """
        if config is None:
            return self.get_from_yaml()
        return self.associated_class()(name=self.name, config=config)

    def __getattr__(self, name: str) -> Any:
        # Using a member where a TaskClass is meant is a common slip. BenchMARL raises ValueError.
        if name in ("config", "update_config") or (name[0] != "_" and name in vars(TaskClass)):
            raise ValueError(f"{self} has no {name}: use {self}.get_from_yaml().{name}.")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
