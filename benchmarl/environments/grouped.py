"""The spec methods that all built-in tasks share."""

from __future__ import annotations

from collections.abc import Iterable

from tensordict import NestedKey
from torchrl.data import Composite
from torchrl.envs import EnvBase

from benchmarl.configuration.registry import SIMULATORS
from benchmarl.environments.common import TaskClass
from benchmarl.errors import require


class GroupedTask(TaskClass):
    """A task whose environment has a `group_map` and uses TorchRL's multi-agent keys.

    Those are "observation", "info" and "action_mask" under each group, and "state" and "info" at
    the root.
    """

    def get_required_packages(self) -> dict[str, str]:
        """Return the modules that the task imports, each with the name that pip installs it by."""
        return SIMULATORS.get(self.env_name(), {})

    def check_simulator(self) -> None:
        require(self.get_required_packages(), f"The task {self.env_name()}/{self.name.lower()}")

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return env.group_map

    def observation_spec(self, env: EnvBase) -> Composite:
        return select_specs(env, self._list_group_keys(env, "observation"))

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    def state_spec(self, env: EnvBase) -> Composite | None:
        return select_specs(env, ["state"])

    def info_spec(self, env: EnvBase) -> Composite | None:
        return select_specs(env, [*self._list_group_keys(env, "info"), "info"])

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return select_specs(env, self._list_group_keys(env, "action_mask"))

    def _list_group_keys(self, env: EnvBase, name: str) -> list[NestedKey]:
        return [(group, name) for group in self.group_map(env)]


def select_specs(env: EnvBase, keys: Iterable[NestedKey]) -> Composite | None:
    """Copy some entries of an environment's unbatched observation spec.

    Args:
        env: The environment.
        keys: Root keys, or pairs of a group and a key. Those that `env` lacks are skipped.

    Returns:
        The selected specs, or None if `env` has none of the keys.
    """
    observed = env.full_observation_spec_unbatched
    selection = Composite(device=observed.device)
    for key in keys:
        if isinstance(key, str):
            if key in observed:
                selection[key] = observed[key].clone()
            continue
        group, name = key
        if group in observed and name in observed[group]:
            if group not in selection:
                selection[group] = Composite(shape=observed[group].shape, device=observed.device)
            selection[key] = observed[key].clone()
    return None if selection.is_empty() else selection
