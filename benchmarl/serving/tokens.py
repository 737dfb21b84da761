"""The secret that clients show to a server."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path

from benchmarl.client import TOKEN_VARIABLE
from benchmarl.errors import ConfigError
from benchmarl.storage.atomic_write import sync

_MIN_LENGTH = 16


def load_token(path: Path) -> tuple[str, str]:
    """Return the token and where it is kept: in `BENCHMARL_TOKEN`, or else in the file `path`.

    If needed, the file is created with a random token, and only its owner can read it.

    Raises:
        ConfigError: If the token is too short, or other users can read its file.
    """
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _check(token, TOKEN_VARIABLE), TOKEN_VARIABLE
    if not (path := path.expanduser()).exists():
        _create(path)
    status = path.stat()
    if status.st_mode & 0o077 or status.st_uid != os.getuid():
        raise ConfigError(
            f"Other users have access to the token in {path}. Delete that file to get a new token, "
            f"or set {TOKEN_VARIABLE}."
        )
    token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    return _check(token, str(path)), str(path)


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A temporary file has mode 0600. Linking it cannot replace the token of another server.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token") as file:
        print(secrets.token_urlsafe(32), file=file, flush=True)
        sync(Path(file.name))
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)


def _check(token: str, source: str) -> str:
    if len(token) < _MIN_LENGTH or not re.fullmatch(r"[!-~]+", token):
        raise ConfigError(
            f"The token in {source} must have at least {_MIN_LENGTH} ASCII characters, and no "
            "spaces."
        )
    return token
