"""The private parts of JAX that we use."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax

_THREADS_VARIABLE = "PJRT_NPROC"  # XLA reads it when it creates a client.


@functools.cache
def get_cpu_device(n_threads: int) -> Any:
    """Return a CPU device that has `n_threads` threads, and whose calls wait for their results.

    JAX's own device has a thread for each core, whatever the run's share of them is. This one
    belongs to a client of its own, so the user's JAX code is not affected. With a version of JAX
    that cannot make such a client, it is JAX's own device.
    """
    before = os.environ.get(_THREADS_VARIABLE)
    os.environ[_THREADS_VARIABLE] = str(n_threads)
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        return client.local_devices()[0]
    except (ImportError, TypeError):
        return jax.devices("cpu")[0]
    finally:
        del os.environ[_THREADS_VARIABLE]
        if before is not None:
            os.environ[_THREADS_VARIABLE] = before
