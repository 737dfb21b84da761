"""Listen on a socket, and run a service there until it is told to stop."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from pathlib import Path

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from benchmarl.configuration.fields import PathLike
from benchmarl.configuration.server import ServerSettings
from benchmarl.errors import ConfigError
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.serving.acting import BatchedPolicy
from benchmarl.serving.app import build_app
from benchmarl.serving.encoding import TaskEncoding
from benchmarl.serving.service import TICK, PolicyService
from benchmarl.serving.tokens import load_token

_MAX_HEADER_BYTES = 1 << 16


class Server:
    """A service on its socket. Connections are queued from its construction on.

    Args:
        service: What answers the requests.
        settings: The address and the limits.
        token_file: The file that holds the token, unless `BENCHMARL_TOKEN` does.

    Attributes:
        url: The address that clients use.
        token_source: The file or variable that holds the token, or None if none is needed.

    Raises:
        ConfigError: If the address is in use, or is open to other machines without a token.
    """

    def __init__(self, service: PolicyService, settings: ServerSettings, token_file: Path):
        token: str | None = None
        self.token_source: str | None = None
        if settings.require_token:
            token, self.token_source = load_token(token_file)
        config = uvicorn.Config(
            build_app(service, token, settings.max_request_bytes),
            http=_LimitedHeaders,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=2,
        )
        self._service, self._server = service, uvicorn.Server(config)
        self._socket = _listen(settings)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Answer requests until `stop` is called, or SIGINT or SIGTERM arrives."""
        with self._socket:
            uvloop.run(self._serve())

    def stop(self) -> None:
        """Make `run` finish the open requests, and return. Any thread may call this."""
        self._server.should_exit = True

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._socket]))
        while not (await asyncio.wait([serving], timeout=TICK))[0]:
            self._service.tick()
        serving.result()


def load_service(
    source: PathLike,
    settings: ServerSettings,
    *,
    best: bool = False,
    deterministic: bool | None = None,
) -> PolicyService:
    """Return the service of a trained policy. The arguments are those of `load_policy`."""
    run = SavedRun.open(source, best=best)
    loaded = run.load()
    loaded.check_is_complete()
    actors = {group: loaded.build_actor(group) for group in run.groups}
    deterministic = not loaded.needs_sampling if deterministic is None else deterministic
    encoding = TaskEncoding(loaded.policies.inputs.specs, run.groups, for_training=False)
    return PolicyService(BatchedPolicy(actors, deterministic=deterministic), encoding, settings)


def _listen(settings: ServerSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = found[0]
        if not (settings.require_token or ipaddress.ip_address(address[0]).is_loopback):
            raise ConfigError(f"Other machines can reach {settings.host}, so it needs a token.")
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {settings.port} of {settings.host}: "
            f"{str(error.strerror).partition(' (')[0]}. Choose another port or host."
        ) from None


class _LimitedHeaders(HttpToolsProtocol):
    """Uvicorn's fast parser, which by itself would collect headers of any length."""

    _bytes_outside_body = 0

    def data_received(self, data: bytes) -> None:
        self._bytes_outside_body += len(data)
        super().data_received(data)
        if self._bytes_outside_body > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {_MAX_HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_outside_body = 0
        super().on_message_complete()
