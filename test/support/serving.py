"""Start servers on loopback, in a thread or a process, and send them requests as they are."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

from benchmarl.client import PolicyClient
from benchmarl.configuration.server import ServerSettings
from benchmarl.data.external.journal import JOURNAL, read_records
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.saved_runs.published import Published, publish
from benchmarl.serving.server import Server, load_service
from benchmarl.serving.training import TrainingService, TrainingSettings


@contextlib.contextmanager
def running(service, settings, token_file):
    """Run a server in a thread, and yield a client that has its token."""
    server = Server(service, settings, token_file)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with PolicyClient(server.url, token_file=server.token_source) as client:
            yield client
    finally:
        server.stop()
        thread.join()


def serving(run, token_file="token", *, deterministic=True, **settings):
    settings = ServerSettings(port=0, **settings)
    service = load_service(run, settings, deterministic=deterministic)
    return running(service, settings, Path(token_file))


def publish_run(run, folder="shared", version=0):
    """Hand a finished run's policy to a training server, as a trainer would."""
    publish(Path(folder), Published(version, SavedRun.open(run)))
    return Path(folder).resolve()


@contextlib.contextmanager
def training(folder, **settings):
    settings = TrainingSettings(**{"port": 0, **settings})
    with (
        contextlib.closing(TrainingService(folder, settings)) as service,
        running(service, settings, folder / "token") as client,
    ):
        yield client


def start_training_process(folder, **settings):
    """Start a training server as a trainer does, and return the process and its address."""
    (folder / "server.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarl.serving.training", folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
    print(json.dumps({"port": 0, **settings}), file=process.stdin, flush=True)
    wait_until(lambda: (folder / "server.json").exists() or process.poll() is not None)
    return process, json.loads((folder / "server.json").read_text())["url"]


def send(client, path, body=None, *, verb="POST", headers=None):
    """Send one request to the client's server. Return the status, the answer and the headers."""
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(client.url).netloc)
    with contextlib.closing(connection):
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(verb, path, body, client._headers if headers is None else headers)
        response = connection.getresponse()
        data = response.read()
    is_json = response.getheader("Content-Type") == "application/json"
    return response.status, json.loads(data) if is_json else data, response.headers


def read_journal(folder, *kinds):
    return [record for record, _ in read_records(folder / JOURNAL) if record.kind in kinds]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
