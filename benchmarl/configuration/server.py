"""What a server's users know of it without importing it: its settings, files and packages."""

from __future__ import annotations

import dataclasses
import math

from benchmarl.errors import ConfigError

# The default file of the token. It is outside of runs and repositories, since those get shared.
TOKEN_FILE = "~/.config/benchmarl/token"
# A run's server writes its address to this file, beside the journal.
ADDRESS_FILE = "server.json"
# The optional packages that a server needs: their pip names, by module.
SERVER_PACKAGES = {
    "fastapi": "fastapi",
    "fastapi_offline": "fastapi-offline",
    "httptools": "httptools",
    "uvicorn": "uvicorn",
    "uvloop": "uvloop",
}


@dataclasses.dataclass(frozen=True)
class ServerSettings:
    """Where a server listens, and what it accepts.

    Attributes:
        host: The address to listen on.
        port: The port to listen on, or 0 for any free one.
        require_token: Whether requests need the token. Only a server on loopback may go without.
        episode_timeout: The seconds without a request after which an episode is abandoned.
        max_open_episodes: The most episodes that may be open at once.
        max_request_bytes: The size of the largest body of a request.
    """

    host: str = "127.0.0.1"
    port: int = 8765
    require_token: bool = True
    episode_timeout: float = 60.0
    max_open_episodes: int = 1024
    max_request_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"The port is {self.port}, but must be from 0 to 65535.")
        for name in ("episode_timeout", "max_open_episodes", "max_request_bytes"):
            if not 0 < getattr(self, name) < math.inf:
                raise ConfigError(f"{name} is {getattr(self, name)}, but must be above 0.")
