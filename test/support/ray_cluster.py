"""Runs a sweep on a local Ray cluster of 2 CPUs, kills a worker, and interrupts the sweep.

With `tune` as the first argument, it runs a study in the same way.
Run it only in a network namespace that has no interface but loopback.
"""

import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from support.sweeps import held_workers, start, wait_for

assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
    # With this file Ray does not look for a cloud's metadata.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    cluster = ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100_000_000,
        _temp_dir=home,
    )
    try:
        arguments = [*sys.argv[1:], "--ray-address", cluster.address_info["gcs_address"]]
        gate = Path("gate_1_3")
        if arguments[0] == "tune":
            start, gate = functools.partial(start, command=arguments.pop(0)), Path("gate_100000_3")
        gate.touch()
        sweep = start(*arguments)
        wait_for(held_workers, sweep)[0].kill()
        wait_for(lambda: "has lost its worker" in Path("sweep.log").read_text(), sweep)
        wait_for(held_workers, sweep)
        os.killpg(sweep.pid, signal.SIGINT)
        wait_for(lambda: list(Path().rglob(".stop_*")), sweep)
        gate.unlink()
        assert sweep.wait() == 130, Path("sweep.log").read_text()
        assert start(*arguments).wait() == 0, Path("sweep.log").read_text()
    finally:
        ray.shutdown()
