"""Data-parallel training: one run on the processes, or *ranks*, that torchrun has started.

Every rank is a full replica of the run. Only two kinds of work are divided:

- `collection.py`: each rank steps a share of the environments, and all get the whole batch. So
  normalizers, advantages, replay, health checks and callbacks see what they see in one process.
- `update.py`: all ranks draw the same minibatch, and each computes the gradient of a share of it.
  `division.py` and `additivity.py` first check that those add up to the whole minibatch's, and
  `shares.py` adds them.

`process_group.py` connects the ranks, on one machine through `shared_memory.py`, and `agreement.py`
checks that they remain one run. A single process imports none of this.
"""
