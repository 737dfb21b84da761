"""Connect the ranks through `torch.distributed`, and notice when one of them is lost."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarl.collective import Collective, Value
from benchmarl.distributed.shared_memory import MAX_BYTES, SharedMemory
from benchmarl.errors import RankError
from benchmarl.ranks import claim_rank, count_ranks, get_rank
from benchmarl.storage.checkpoint import decode_state, encode_state

LOOPBACK = "127.0.0.1"
SECONDS_BETWEEN_HEARTBEATS = 0.5
# A rank counts as lost after this long without a heartbeat. One that has died is noticed at once.
SECONDS_OF_SILENCE = 35
# After a loss, the training loop has this long to end by itself, which closes the logs properly.
SECONDS_TO_UNWIND = 10

_LOST = (
    "Rank {rank} of {size} stops, because another rank has ended or does not answer. That rank's "
    "own output says why. The checkpoints are intact: resume the run, or give torchrun "
    "--max-restarts to have it do so."
)


class ProcessGroup(Collective):
    """The processes of this torchrun launch.

    NCCL carries tensors on GPUs, and Gloo those on the CPU. On one machine, all but the largest of
    the latter go through shared memory.
    """

    def __init__(self) -> None:
        self.rank, self.size = get_rank(), count_ranks()
        claim_rank()
        self._has_announced_loss = False
        is_one_machine = int(os.environ["LOCAL_WORLD_SIZE"]) == self.size
        if is_one_machine:  # Both libraries would listen on the machine's network address.
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
        if not dist.is_initialized():  # A user's script may have its own process group.
            store = self._open_store(is_one_machine)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        self._groups = {"cpu": dist.new_group(backend="gloo")}
        self._watchers = 0
        self._is_leaving = threading.Event()
        timeout = datetime.timedelta(seconds=SECONDS_OF_SILENCE)
        self._heartbeats = dist.new_group(backend="gloo", timeout=timeout)
        self._watchdog = threading.Thread(target=self._watch_ranks, daemon=True)
        self._watchdog.start()
        atexit.register(self._leave)
        self._shared_memory: SharedMemory | None = None  # Gloo has to set it up.
        if is_one_machine:
            self._shared_memory = SharedMemory.connect(self)

    def gather(self, tensor: Tensor) -> Tensor:
        try:
            with self.watch():
                if self._shared_memory and tensor.is_cpu and tensor.nbytes <= MAX_BYTES:
                    return self._shared_memory.gather(tensor)
                return self._gather_through_torch(tensor)
        except (RuntimeError, ConnectionError) as error:
            self._announce_loss()
            raise RankError(f"Rank {self.rank} cannot go on without the others.") from error

    def gather_values(self, value: Value) -> list[Value]:
        # Torch's `all_gather_object` would unpickle whatever arrives.
        data = torch.frombuffer(bytearray(encode_state(value)), dtype=torch.uint8)
        lengths = self.gather(torch.tensor([len(data)])).flatten().tolist()
        parts = self.gather(torch.nn.functional.pad(data, (0, max(lengths) - len(data))))
        pairs = zip(parts, lengths, strict=True)
        return [decode_state(part[:length].numpy().tobytes()) for part, length in pairs]

    def any(self, flag: bool) -> bool:
        return bool(self.gather(torch.tensor([flag], dtype=torch.uint8)).any())

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    def _gather_through_torch(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda and "cuda" not in self._groups:
            self._groups["cuda"] = dist.new_group(backend="nccl")
        parts = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(parts.unbind()), tensor.contiguous(), self._groups[tensor.device.type])
        return parts

    def _announce_loss(self) -> None:
        """Say it at once, since torchrun may end this process before an error has been printed."""
        if not self._has_announced_loss:
            self._has_announced_loss = True
            os.write(2, f"\nError: {_LOST.format(rank=self.rank, size=self.size)}\n".encode())

    def _open_store(self, is_one_machine: bool) -> Any:
        """Return the store through which the ranks find each other."""
        host = LOOPBACK if is_one_machine else os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        is_host = self.rank == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True"
        # A store listens on every interface, unless it is given a socket.
        listener = (
            socket.create_server((host, port)).detach() if is_host and is_one_machine else None
        )
        store = dist.TCPStore(host, port, is_master=is_host, master_listen_fd=listener)
        # A store of torchrun's own still has the addresses from before a restart.
        return dist.PrefixStore(f"benchmarl/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)

    def _watch_ranks(self) -> None:
        """Exchange heartbeats until a rank is gone, and then end a process that still needs it.

        The training loop may be in a long collection, or be waiting for a rank that hangs.
        """
        with contextlib.suppress(RuntimeError):
            has_left = torch.zeros(1)
            while not has_left.item():
                has_left.fill_(self._is_leaving.wait(SECONDS_BETWEEN_HEARTBEATS))
                dist.all_reduce(has_left, group=self._heartbeats)
        unneeded_at = time.monotonic()
        while not self._is_leaving.wait(SECONDS_BETWEEN_HEARTBEATS):
            if not self._watchers:
                unneeded_at = time.monotonic()
            elif time.monotonic() - unneeded_at > SECONDS_TO_UNWIND:
                self._announce_loss()
                os._exit(1)

    def _leave(self) -> None:
        """Stop the heartbeats, since a thread inside Gloo would abort the interpreter's exit."""
        self._is_leaving.set()
        self._watchdog.join()


@functools.cache
def join_ranks() -> ProcessGroup:
    """Connect to the other ranks, once for all the runs of this process."""
    return ProcessGroup()
