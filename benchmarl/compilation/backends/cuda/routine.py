"""Running a routine on the device. One pass is a CUDA graph, and the host waits after the last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from benchmarl.compilation.backends.cuda.driver import Driver
from benchmarl.compilation.backends.cuda.encode import Encoding, Header, NeedsHost
from benchmarl.compilation.backends.cuda.steps import BoundSteps
from benchmarl.compilation.backends.transfers import check_passes, count_possible_passes
from benchmarl.compilation.runtime.routine import (
    Action,
    Gather,
    Passes,
    Routine,
    Run,
    Stop,
    perform,
)
from benchmarl.formatting import log_message
from benchmarl.gpu_memory import is_out_of_gpu_memory

# A graph's back end keeps this many captured passes, of the routines that it has made.
MAX_CAPTURED_PASSES = 8

_log_once = functools.cache(log_message)


class RoutineMaker:
    """Makes routines. Those that differ only in their tensors' addresses share a CUDA graph.

    Args:
        driver: The device.
        captures: Whether to capture CUDA graphs, which does not pay for work that is done once.
    """

    def __init__(self, driver: Driver, *, captures: bool = True):
        self.driver, self._captures = driver, captures
        self._passes: dict[Hashable, _Pass] = {}  # The most recently used comes last.

    def __call__(self, actions: Sequence[Action]) -> Routine:
        """Return a routine that runs on the device, or else one that waits for each kernel."""
        try:
            return CudaRoutine(actions, self)
        except NeedsHost:
            return Routine(actions)

    def find_pass(self, routines: Sequence[CudaRoutine]) -> _Pass:
        """Return what does one pass of all of these routines, which have the same signature."""
        encodings = [routine.encoding for routine in routines]
        calls = tuple(id(call) for encoding in encodings for call in encoding.torch_calls)
        key = routines[0].signature, len(routines), calls
        found = self._passes.pop(key, None) or _Pass(encodings, self.driver, self._captures)
        self._passes = dict([*self._passes.items(), (key, found)][-MAX_CAPTURED_PASSES:])
        return found


class CudaRoutine(Routine):
    """A routine whose passes are all queued at once. After a stop, the others do nothing."""

    def __init__(self, actions: Sequence[Action], maker: RoutineMaker):
        super().__init__(actions)
        self.encoding = Encoding(self.actions, maker.driver)
        self.signature = _Signature((len(self.encoding.frame), *self.encoding.launches))
        self._frame = np.array(self.encoding.frame, np.int64)
        self._maker, self._max_passes = maker, count_possible_passes(actions)

    def run(self, first: int, end: int) -> Stop | None:
        return self.run_together([Passes(self, first, end)])[0]

    @classmethod
    def run_together(cls, work: Sequence[Passes]) -> list[Stop | None]:
        routines = [routine for routine, *_ in work if isinstance(routine, CudaRoutine)]
        assert len(routines) == len(work) and len({each.signature for each in routines}) == 1
        frames = np.stack([routine._frame for routine in routines])
        for frame, routine, (_, first, end) in zip(frames, routines, work, strict=True):
            check_passes(first, end, routine._max_passes)
            frame[: len(Header._fields)] = Header(first < end, first, end)
            for target, source in routine.encoding.uploads:
                target.copy_(source, non_blocking=True)
        count = max(end - first for _, first, end in work)
        headers = routines[0]._maker.find_pass(routines).repeat(frames, count)
        return list(map(CudaRoutine._read_stop, routines, headers))

    def _read_stop(self, header: Header) -> Stop | None:
        if header.stopped_by < 0:
            return None
        action = self.encoding.origins[header.stopped_by]
        if isinstance(action, Gather):
            raise IndexError("index out of range in a gather")
        return Stop(header.pass_number, action)


class CudaKernel:
    """A `Kernel` that waits for its steps. A `CudaRoutine` queues them itself, and does not."""

    def __init__(self, bound: BoundSteps, make_routine: RoutineMaker):
        self.bound, self._make_routine = bound, make_routine

    def __call__(self) -> bool:
        succeeded = self._routine.run(0, 1) is None
        for download in self.bound.downloads:
            perform(download, 0)
        return succeeded

    @functools.cached_property
    def _routine(self) -> Routine:
        on_device = CudaKernel(self.bound._replace(downloads=[]), self._make_routine)
        return CudaRoutine([Run(on_device)], self._make_routine)


class _Signature(tuple):
    """A tuple that is hashed only once, since a scan makes it long."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()


class _Pass:
    """The launches of one pass, each for all replicas, which differ only in their frames."""

    def __init__(self, encodings: Sequence[Encoding], driver: Driver, captures: bool):
        self._driver, self._launches = driver, encodings[0].launches
        self._torch_calls = [*zip(*(encoding.torch_calls for encoding in encodings), strict=True)]
        # These frames say that no routine is running, so capturing changes no result.
        size = len(encodings), len(encodings[0].frame)
        self._frames = torch.zeros(size, dtype=torch.int64, device=driver.device)
        self._replay: Callable[[], None] | None = None
        if captures:
            frames = [[*Header(0, 0, 0), *each.frame[len(Header._fields) :]] for each in encodings]
            self._frames.copy_(torch.tensor(frames))
            self._replay = self._capture()

    def _capture(self) -> Callable[[], None] | None:
        queue = functools.partial(self._queue, may_raise=True)
        try:
            with self._driver.activate():
                return self._driver.capture(queue, calls_torch=bool(self._torch_calls))
        except (IndexError, RuntimeError) as error:
            if is_out_of_gpu_memory(error):
                raise
            reason = str(error).partition("\n")[0]
            _log_once(f"A compiled part is launched from Python, not as a CUDA graph: {reason}")
            return None

    def repeat(self, frames: np.ndarray, count: int) -> list[Header]:
        """Do `count` passes from these frames, and return what has become of their headers."""
        self._frames.copy_(torch.from_numpy(frames), non_blocking=True)
        with self._driver.activate():
            for _ in range(count):
                (self._replay or self._queue)()
        return [Header(*words) for words in self._frames[:, : len(Header._fields)].tolist()]

    @torch.no_grad()
    def _queue(self, *, may_raise: bool = False) -> None:
        (replicas, stride), torch_calls = self._frames.shape, iter(self._torch_calls)
        for launch in self._launches:
            if launch is not None:
                kernel, blocks, *rest = launch
                arguments = self._frames.data_ptr(), stride, *rest
                self._driver.launch(kernel, blocks, replicas, arguments)
                continue
            for call, failed in next(torch_calls):
                try:
                    call()
                except (IndexError, RuntimeError) as error:
                    if may_raise or is_out_of_gpu_memory(error):
                        raise
                    failed.fill_(True)  # If it matters, the eager code runs and raises it again.
