"""`SharedMemory` gathers tensors among the ranks of one machine, in place of Gloo.

An exchange through Gloo's threads and sockets takes about as long as a small update. Here each rank
writes its tensor into memory that the others have mapped, and tells them so through a pipe. Neither
has a name in the file system, so a rank that is killed leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import time

import torch
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from benchmarl.collective import Collective

# Gloo carries larger tensors, for which its delay does not matter.
MAX_BYTES = 16 * 2**20
# A process that sleeps is slow to wake, so a rank first waits this long without sleeping.
_SECONDS_AWAKE = 0.005
_NOTICE_BYTES = 8


class SharedMemory:
    """The connections of one rank to the others, which `connect` makes.

    Args:
        rank: This rank's number.
        slots: The two halves of each rank's memory, as bytes.
        outgoing: The pipes to the other ranks.
        incoming: The pipes from them.
    """

    def __init__(
        self, rank: int, slots: list[tuple[Tensor, ...]], outgoing: list[int], incoming: list[int]
    ):
        self._rank, self._slots, self._outgoing, self._incoming = rank, slots, outgoing, incoming
        self._turn = 0

    @classmethod
    def connect(cls, collective: Collective) -> SharedMemory | None:
        """Connect all ranks, or return None on all if one may not open another's files."""
        rank, folder = collective.rank, f"/proc/{os.getpid()}/fd"
        pipes = {other: os.pipe() for other in range(collective.size) if other != rank}
        outgoing, offered = [end for _, end in pipes.values()], [end for end, _ in pipes.values()]
        paths = {other: f"{folder}/{end}" for other, (end, _) in pipes.items()}
        with contextlib.suppress(OSError, AttributeError):  # Some builds of Python lack the call.
            offered.append(memory := os.memfd_create("benchmarl"))
            os.ftruncate(memory, 2 * MAX_BYTES)
            paths[rank] = f"{folder}/{memory}"
        offers, connected = collective.gather_values(paths), None
        with contextlib.suppress(OSError, KeyError):  # A sandbox may hide other processes.
            slots = [_map_slots(offer[owner]) for owner, offer in enumerate(offers)]
            incoming = [os.open(offers[other][rank], os.O_RDONLY) for other in pipes]
            connected = cls(rank, slots, outgoing, incoming)
        has_failed = collective.any(connected is None)
        for descriptor in offered:
            os.close(descriptor)
        return None if has_failed else connected

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the tensors of all ranks, as [size, ...].

        Raises:
            ConnectionError: If another rank has ended, hangs, or is in another exchange.
        """
        # A rank can be one exchange ahead of another, but not two. So two slots are enough.
        self._turn, n_bytes = 1 - self._turn, tensor.nbytes
        parts = [
            slots[self._turn][:n_bytes].view(tensor.dtype).view(tensor.shape)
            for slots in self._slots
        ]
        parts[self._rank].copy_(tensor.detach())
        notice = n_bytes.to_bytes(_NOTICE_BYTES)
        for pipe in self._outgoing:
            os.write(pipe, notice)
        for pipe in self._incoming:
            if _read_notice(pipe) != notice:
                raise ConnectionError("A rank is lost, or has sent a tensor of another size.")
        return torch.stack(parts)


def _map_slots(path: str) -> tuple[Tensor, ...]:
    """Return the two halves of a rank's memory, as bytes."""
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).chunk(2)


def _read_notice(pipe: int) -> bytes:
    """Wait for the other rank's next notice, which is empty if that rank is lost."""
    poller, deadline = select.poll(), time.monotonic() + _SECONDS_AWAKE
    poller.register(pipe, select.POLLIN)
    while not poller.poll(0) and time.monotonic() < deadline:
        os.sched_yield()
    # A rank whose simulator hangs still sends heartbeats. Gloo gives up after the same time.
    has_arrived = poller.poll(1000 * default_pg_timeout.total_seconds())
    return os.read(pipe, _NOTICE_BYTES) if has_arrived else b""
