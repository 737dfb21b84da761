"""`SharedMemory` gathers tensors among the ranks of one machine, in place of Gloo.

An exchange through Gloo's threads and sockets takes about as long as a small update. Here each rank
writes its tensor into memory that the others have mapped, and tells them so through a pipe. Neither
has a name in the file system, so a rank that is killed leaves nothing behind.
"""

from __future__ import annotations

import mmap
import os
import select
import time

import torch
from torch import Tensor

from benchmarl.collective import Collective

# Gloo carries larger tensors, for which its delay does not matter.
MAX_BYTES = 16 * 2**20
# A process that sleeps is slow to wake, so a rank first waits this long without sleeping.
_SECONDS_AWAKE = 0.005
_NOTICE_BYTES = 8


class SharedMemory:
    """The connections of one rank to the others. `collective` is used to set them up."""

    def __init__(self, collective: Collective):
        self._rank = collective.rank
        memory = os.memfd_create("benchmarl")
        os.ftruncate(memory, 2 * MAX_BYTES)
        pipes = {rank: os.pipe() for rank in range(collective.size) if rank != self._rank}
        folder = f"/proc/{os.getpid()}/fd"
        own = f"{folder}/{memory}", {rank: f"{folder}/{end}" for rank, (end, _) in pipes.items()}
        offers = collective.gather_values(own)
        self._slots = [_map_slots(path) for path, _ in offers]
        self._outgoing = [end for _, end in pipes.values()]
        self._incoming = [os.open(offers[rank][1][self._rank], os.O_RDONLY) for rank in pipes]
        collective.any(False)  # All have opened these files.
        for descriptor in (memory, *(end for end, _ in pipes.values())):
            os.close(descriptor)
        self._turn = 0

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the tensors of all ranks, as [size, ...].

        Raises:
            ConnectionError: If another rank has ended, or is in another exchange.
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
                raise ConnectionError("A rank has ended, or has sent a tensor of another size.")
        return torch.stack(parts)


def _map_slots(path: str) -> tuple[Tensor, ...]:
    """Return the two halves of a rank's memory, as bytes."""
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).chunk(2)


def _read_notice(pipe: int) -> bytes:
    """Wait for the other rank's next notice, which is empty if that rank has ended."""
    poller, deadline = select.poll(), time.monotonic() + _SECONDS_AWAKE
    poller.register(pipe, select.POLLIN)
    while not poller.poll(0) and time.monotonic() < deadline:
        os.sched_yield()
    return os.read(pipe, _NOTICE_BYTES)
