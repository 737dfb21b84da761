"""Measure a served policy: its added latency, its throughput with 64 clients, and its memory.

    python benchmarks/serving.py

The server is a process of its own on loopback, with a token. The latency is that of
`PolicyClient.get_action`, less that of `Policy.act` in this process. For the throughput, each
client has a connection, and asks for the next action as soon as it has the last one. In the case
with a journal, each request is on disk before it is answered, but nothing trains.
"""

import asyncio
import contextlib
import itertools
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import uvloop
from result_files import ResultWriter, make_parser

from benchmarl import load_policy
from benchmarl.algorithms import MappoConfig
from benchmarl.client import TOKEN_VARIABLE, PolicyClient
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig
from benchmarl.policies import Policy
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.saved_runs.published import Published, publish

CLIENTS, EPISODE_STEPS, LATENCY_EPISODES = 64, 100, 10
CASES = {
    "MLP": (MlpConfig(), False),
    "GRU": (GruConfig(), False),
    "MLP, with the journal": (MlpConfig(), True),
}


@contextlib.contextmanager
def run_server(checkpoint: Path, folder: Path, has_journal: bool) -> Iterator[tuple[str, int]]:
    """Start a server, and yield its address and its process id."""
    command = ["benchmarl", "serve", str(checkpoint), "--port", "0"]
    if has_journal:
        publish(folder, Published(0, SavedRun.open(checkpoint)))
        command = ["benchmarl.serving.training", str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", *command], **pipes) as server:
        try:
            if has_journal:
                settings = {"port": 0, "on_policy": True, "max_backlog": 10**12}
                print(json.dumps(settings), file=server.stdin, flush=True)
                while not (folder / "server.json").exists() and server.poll() is None:
                    time.sleep(0.05)
                url = json.loads((folder / "server.json").read_text())["url"]
            else:
                url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            yield url, server.pid
        finally:
            server.terminate()


def measure_latency(url: str, policy: Policy, observations: dict) -> dict[str, float]:
    """Time single requests, alternating by episode with the policy in this process."""
    served, local = [], []
    with PolicyClient(url) as client:
        for _ in range(LATENCY_EPISODES):
            episode = client.start_episode()
            for _ in range(EPISODE_STEPS):
                start = time.perf_counter()
                client.get_action(episode, observations)
                served.append(time.perf_counter() - start)
            client.end_episode(episode, truncated=False)
            for _ in range(EPISODE_STEPS):
                start = time.perf_counter()
                policy.act(observations)
                local.append(time.perf_counter() - start)
    return {
        "round_trip_milliseconds": 1e3 * statistics.median(served),
        "added_milliseconds": 1e3 * (statistics.median(served) - statistics.median(local)),
    }


async def measure_load(url: str, pid: int, observations: dict, seconds: float) -> dict[str, float]:
    """Play episodes on all connections. The first fifth of the time is a warm-up."""
    host, port = url.removeprefix("http://").split(":")
    headers = f"Host: {host}\r\nAuthorization: Bearer {os.environ[TOKEN_VARIABLE]}\r\n"
    seen = json.dumps({agent: value.tolist() for agent, value in observations.items()})
    answered, is_over = 0, False

    async def play() -> None:
        reader, writer = await asyncio.open_connection(host, int(port))

        async def post(path: str, body: str) -> None:
            nonlocal answered
            request = f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}"
            writer.write(request.encode())
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(answer)
            answered += 1

        while not is_over:
            name = uuid.uuid4().hex
            await post("/episodes", f'{{"episode":"{name}"}}')
            for number in itertools.takewhile(lambda _: not is_over, range(1, EPISODE_STEPS + 1)):
                step = f'{{"request":{number},"observations":{seen}}}'
                await post(f"/episodes/{name}/get_action", step)
            end = f'{{"request":{EPISODE_STEPS + 1},"truncated":false}}'
            await post(f"/episodes/{name}/end_episode", end)
        writer.close()

    server, samples = psutil.Process(pid), []
    async with asyncio.TaskGroup() as clients:
        for _ in range(CLIENTS):
            clients.create_task(play())
        for _ in range(5):
            await asyncio.sleep(seconds / 5)
            samples.append((time.perf_counter(), answered, sum(server.cpu_times()[:2])))
            samples[-1] += (server.memory_info().rss / 1e6,)
        is_over = True
    times, counts, cpu_seconds, megabytes = zip(*samples, strict=True)
    requests = counts[-1] - counts[0]
    return {
        "requests_per_second": requests / (times[-1] - times[0]),
        "server_cpu_microseconds": 1e6 * (cpu_seconds[-1] - cpu_seconds[0]) / requests,
        "first_megabytes": megabytes[0],
        "last_megabytes": megabytes[-1],
        "requests": requests,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="duration of each case's load")
    arguments = parser.parse_args()
    results = ResultWriter("serving", save=arguments.save)
    torch.set_num_threads(1)
    os.environ.update({"OMP_NUM_THREADS": "1", TOKEN_VARIABLE: secrets.token_urlsafe()})
    for label, (model, has_journal) in CASES.items():
        # The system's temporary folder may be in memory, where a journal would cost too little.
        with tempfile.TemporaryDirectory(dir=".", prefix=".serving") as name:
            folder = Path(name).resolve()
            config = ExperimentConfig(save_folder=str(folder), evaluation=False)
            task = VmasTask.BALANCE.get_from_yaml()
            experiment = Experiment(task, MappoConfig(), model, 0, config)
            policy = load_policy(checkpoint := experiment.save_checkpoint())
            experiment.close()
            (actor,) = policy.actors.values()
            values = torch.randn(actor.inputs[0].shape).numpy()
            observations = dict(zip(actor.agents, values, strict=True))
            with run_server(checkpoint, folder, has_journal) as (url, pid):
                latency = measure_latency(url, policy, observations)
                load = uvloop.run(measure_load(url, pid, observations, arguments.seconds))
        results.add(label, **latency, **load)


if __name__ == "__main__":
    main()
