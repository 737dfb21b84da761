"""`Simulator`: a running batch of environments, with the means to save, restore and trace it.

TorchRL's `EnvBase.state_dict` does not hold a simulator's state. Each kind of environment
therefore has a subclass here or in its suite's folder, which `EnvBuilder.build` chooses.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torchrl.envs import Compose, TransformedEnv

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.random_draws import DEVICE_STREAM
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.errors import CheckpointError
from benchmarl.torchrl_internals import list_serial_envs


class TraceableResets:
    """Says how a simulator's resets are traced. This base class traces them as they are.

    Attributes:
        resets_rows_singly: Whether the simulator resets some of its environments by calling
            `reset_row` for each. That call is then traced once, and vectorized.
    """

    resets_rows_singly = False

    @property
    def may_end_early(self) -> bool:
        """Whether to expect episodes that end before the others."""
        return True

    def guarded_objects(self) -> list[Any]:
        """Return the objects that `patch` changes for a while."""
        return []

    def patch(self, tracer: Tracer | None) -> contextlib.AbstractContextManager:
        """Return the context in which a reset is traced, or with None, repeats a trace's draws."""
        return contextlib.nullcontext()

    def keep_sharing(self) -> contextlib.AbstractContextManager:
        """Return a context for a reset, after which equal tensors that were one are one again.

        A compiled step fits only objects that share their tensors as they do after a step.
        """
        return contextlib.nullcontext()

    def speed_up_full_reset(self, notes: dict[str, Any]) -> contextlib.AbstractContextManager:
        """Return a context for a reset of all that cannot be compiled. `notes` are saved."""
        return contextlib.nullcontext()

    def reset_row(self, index: int) -> None:
        """Reset the state of one environment."""
        raise NotImplementedError

    def replace_row_resets(
        self, reset_rows: Callable[[Tensor], None]
    ) -> contextlib.AbstractContextManager:
        """Return a context in which a reset calls `reset_rows(mask)` to change the state."""
        raise NotImplementedError


class Simulator:
    """A TorchRL environment whose internals are unknown, so a restore restarts its episodes.

    Attributes:
        env: The batched environment, with all of the run's transforms.
        may_step_past_end: Whether an environment whose episode is done may be stepped before it
            is reset. Evaluation needs that to play episodes of different lengths side by side.
        why_unrestored: After `load_state_dict`, the reason why the saved episodes cannot go on,
            or None if they can.
    """

    may_step_past_end = False
    why_unrestored: str | None = "this simulator cannot be saved"

    def __init__(self, env: TransformedEnv):
        self.env = env

    def active(self) -> contextlib.AbstractContextManager:
        """Return the context that must surround every use of the environment."""
        return contextlib.nullcontext()

    def allow_gradients(self) -> None:
        """Let gradients flow from rewards and observations to actions, if the simulator can."""

    def detach_state(self) -> None:
        """Detach the state from the autograd graph, so that gradients stop at this step."""

    def list_parts(self, *, with_objects: bool) -> dict[str, Any]:
        """Return the objects in which a user's code may keep values, by names that are stored.

        Args:
            with_objects: Also list the objects that make up a `TensorSimulator`.
        """
        envs = {"": self.env}
        for index, sub_env in enumerate(list_serial_envs(self.env.base_env)):
            envs[f"copy {index}'s "] = sub_env
        parts: dict[str, Any] = {}
        for prefix, env in envs.items():
            parts[f"{prefix}wrapper"] = env
            if isinstance(env, TransformedEnv):
                parts[f"{prefix}base"] = env.base_env
                chain = env.transform if isinstance(env.transform, Compose) else [env.transform]
                for index, transform in enumerate(chain):
                    parts[f"{prefix}transform {index} ({type(transform).__name__})"] = transform
        return parts

    def state_dict(self) -> dict[str, Any]:
        return self._get_extra_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_extra_state(state)

    def _get_extra_state(self) -> dict[str, Any]:
        """Return the state outside the simulator's own objects: transforms and random streams."""
        return {"transforms": copy.deepcopy(self.env.transform.state_dict())}

    def _set_extra_state(self, state: dict[str, Any]) -> None:
        self.env.transform.load_state_dict(state["transforms"])


class TensorSimulator(Simulator):
    """An environment made only of Python objects and tensors, which can be saved and traced."""

    may_step_past_end = True
    why_unrestored = None

    def objects(self) -> ObjectGraph:
        """Describe the simulator's current state as serializable data and tensors."""
        raise NotImplementedError

    def patch_for_tracing(self, tracer: Tracer) -> contextlib.AbstractContextManager:
        """Return the context that must surround a step while it is traced."""
        return contextlib.nullcontext()

    def traceable_resets(self) -> TraceableResets:
        """Return what is needed to trace this simulator's resets."""
        return TraceableResets()

    def compiled_physics(
        self, compiler: Compiler
    ) -> Callable[[], contextlib.AbstractContextManager] | None:
        """Return a factory of contexts in which only the physics engine runs compiled, or None.

        This is the fallback for a scenario whose own code causes a graph break.
        """
        return None

    def list_parts(self, *, with_objects: bool) -> dict[str, Any]:
        roots = self.objects().roots if with_objects else []
        parts = {f"{type(root).__name__} {index}": root for index, root in enumerate(roots)}
        return parts | super().list_parts(with_objects=with_objects)

    def detach_state(self) -> None:
        graph = self.objects()
        graph.rebind([t if t.grad_fn is None else t.detach() for t in graph.tensors])

    def state_dict(self) -> dict[str, Any]:
        graph = self.objects()
        return {
            **super().state_dict(),
            "objects": graph.nodes,
            # A single deep copy keeps views on the same memory, which in-place writes rely on.
            "tensors": copy.deepcopy(graph.tensors),
            "on_device": [tensor.device.type == self.env.device.type for tensor in graph.tensors],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.load_objects(state)

    def load_objects(self, state: dict[str, Any]) -> None:
        """Load the simulator's own objects, without its transforms and random streams.

        Raises:
            CheckpointError: If the saved objects do not match those that the code builds now.
        """
        tensors = [
            tensor.to(self.env.device if on_device else "cpu")
            for tensor, on_device in zip(
                copy.deepcopy(state["tensors"]), state["on_device"], strict=True
            )
        ]
        # A run on the CPU could not tell which tensors the code keeps there, whatever the device.
        is_moved_to_gpu = self.env.device.type == "cuda" and DEVICE_STREAM not in state
        try:
            self.objects().load(state["objects"], tensors, keep_devices=is_moved_to_gpu)
        except (AttributeError, KeyError, ValueError) as error:
            raise CheckpointError(
                f"The saved simulator does not fit this scenario's code ({error}). "
                "Use the scenario's code and the VMAS version that the run was started with."
            ) from error

    @contextlib.contextmanager
    def rollback_on_exit(self) -> Iterator[None]:
        """Undo on exit whatever happens to the environment inside the context."""
        extra_state = self._get_extra_state()
        try:
            with self.objects().rollback_on_exit():
                yield
        finally:
            self._set_extra_state(extra_state)
