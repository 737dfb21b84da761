"""The client of a served policy. It needs only the standard library, so you can copy this file."""

from __future__ import annotations

import dataclasses
import http.client
import json
import os
import threading
import time
import urllib.parse
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

TOKEN_VARIABLE = "BENCHMARL_TOKEN"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# With these, a proxy says that it has no answer. The request may still have had its effect.
_GATEWAY_ERRORS = (502, 503, 504)


class RequestError(Exception):
    """The server has refused a request, which therefore had no effect.

    Attributes:
        status: The HTTP status.
    """

    def __init__(self, message: str, status: int):
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]


class ServerUnavailableError(ConnectionError):
    """The server has not answered for `retry_seconds`. The same call can safely be made again."""


@dataclasses.dataclass
class _Requests:
    """The number of an episode's last request, and its content as long as it has no answer."""

    number: int = 0
    unanswered: tuple[str, str] | None = None


class PolicyClient:
    """Plays episodes with `benchmarl serve`, or with a run of `task=external/own`.

    Observations, actions and rewards are dicts by agent. Their values may be numbers, lists,
    arrays, tensors, or dicts and tuples of those. A call that gets no answer is repeated, and
    counts once. While training is behind, calls wait. Threads may share a client, if each plays
    its own episodes.

    Args:
        url: The address that the server has printed.
        token: The server's token. The default is the content of `token_file` if that is given, and
            else the environment variable `BENCHMARL_TOKEN`.
        token_file: The file that the server keeps its token in.
        retry_seconds: For how long to keep trying if the server does not answer.

    Raises:
        ValueError: If `url` is no HTTP address, or the token cannot be one.
        FileNotFoundError: If `token_file` does not exist, as before a server's first start.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8765",
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        retry_seconds: float = 60.0,
    ):
        self.url, self.retry_seconds = url, retry_seconds
        self._address = urllib.parse.urlsplit(url)
        if self._address.scheme not in ("http", "https") or not self._address.hostname:
            raise ValueError(f"{url!r} is no address such as http://127.0.0.1:8765.")
        self._headers = {"Content-Type": "application/json"}
        if token is None and token_file is not None:
            try:
                token = Path(token_file).expanduser().read_text(encoding="utf-8-sig")
            except FileNotFoundError:
                raise FileNotFoundError(
                    f"There is no token file {token_file}. Wait until the server has printed its "
                    "address and where its token is. On another machine, copy that file first."
                ) from None
        if token := (token or os.environ.get(TOKEN_VARIABLE, "")).strip():
            if not (token.isascii() and token.isprintable()):  # Python's own error would quote it.
                raise ValueError("The token must be one line of ASCII characters.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._episodes: dict[str, _Requests] = {}
        self._idle: list[http.client.HTTPConnection] = []
        self._lock, self._pid = threading.Lock(), os.getpid()

    def get_spaces(self) -> dict[str, Any]:
        """Return each group's agents and spaces, and the server's limits."""
        return self._send("GET", "/spaces", None)

    def start_episode(self) -> str:
        """Open an episode, and return the id that the other methods take."""
        episode = uuid.uuid4().hex
        self._send("POST", "/episodes", json.dumps({"episode": episode}))
        self._episodes[episode] = _Requests()
        return episode

    def get_action(
        self,
        episode: str,
        observations: Mapping[Any, Any],
        *,
        action_masks: Mapping[Any, Any] | None = None,
        state: Any = None,
    ) -> dict[Any, Any]:
        """Let the policy choose the actions of one step.

        Args:
            episode: The result of `start_episode`.
            observations: The observation of each agent that acts in this step.
            action_masks: Each of those agents' legal actions, if the task has masks that are not
                part of its observations.
            state: The global state, if the task has one. Only training needs it.

        Returns:
            The action of each agent that has a legal one, as numbers, lists and dicts.

        Raises:
            RequestError: If a value does not fit its space, or the episode is not open.
            ServerUnavailableError: If the server does not answer.
        """
        step = {"observations": observations, "action_masks": action_masks, "state": state}
        actions = self._call(episode, "get_action", step)["actions"]
        return {agent: actions[str(agent)] for agent in observations if str(agent) in actions}

    def log_action(
        self,
        episode: str,
        observations: Mapping[Any, Any],
        actions: Mapping[Any, Any],
        *,
        action_masks: Mapping[Any, Any] | None = None,
        state: Any = None,
    ) -> None:
        """Report a step whose actions were chosen elsewhere, in place of calling `get_action`.

        `actions` has one for each agent that acts. On-policy algorithms refuse such steps.
        """
        step = {"observations": observations, "action_masks": action_masks, "state": state}
        self._call(episode, "log_action", step | {"actions": actions})

    def log_returns(
        self,
        episode: str,
        rewards: Mapping[Any, Any],
        *,
        terminated: Mapping[Any, Any] | None = None,
    ) -> None:
        """Report rewards for the last step. Those of several calls add up.

        Args:
            episode: The result of `start_episode`.
            rewards: A number for any of the agents, including those that did not act.
            terminated: True for each agent that is finished for good, while the episode may go on.
        """
        self._call(episode, "log_returns", {"rewards": rewards, "terminated": terminated})

    def end_episode(
        self,
        episode: str,
        observations: Mapping[Any, Any] | None = None,
        *,
        truncated: bool,
        action_masks: Mapping[Any, Any] | None = None,
        state: Any = None,
    ) -> None:
        """Close an episode.

        Args:
            episode: The result of `start_episode`.
            observations: The final observations, which training needs if `truncated` is true.
            truncated: False if the episode has terminated, and true if it was only cut off, as by
                a time limit. Training then bootstraps from the final observations.
            action_masks: The masks that go with `observations`.
            state: The final global state.
        """
        step = {"observations": observations, "action_masks": action_masks, "state": state}
        self._call(episode, "end_episode", step | {"truncated": truncated})
        del self._episodes[episode]

    def close(self) -> None:
        """Close the connections. This ends no episode."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def __enter__(self) -> PolicyClient:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, episode: str, method: str, values: Mapping[str, Any]) -> Any:
        """Send an episode's next request. A repetition of an unanswered one keeps its number."""
        if (requests := self._episodes.get(episode)) is None:
            raise RequestError(f"This client has no open episode {episode!r}.", 404)
        fields = {
            name: {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else value
            for name, value in values.items()
            if value is not None
        }
        content = json.dumps(fields, separators=(",", ":"), default=_to_list)
        if requests.unanswered != (method, content):
            requests.number += 1
        requests.unanswered = method, content
        body = f'{content[:-1]}{"," if fields else ""}"request":{requests.number}}}'
        try:
            answer = self._send("POST", f"/episodes/{episode}/{method}", body)
        except RequestError as error:
            if error.status == 404:  # The episode has timed out.
                del self._episodes[episode]
            raise
        requests.unanswered = None
        return answer

    def _send(self, verb: str, path: str, body: str | None) -> Any:
        """Return the server's answer. Repeat the request if there is none, or it says to wait."""
        deadline, pause = time.monotonic() + self.retry_seconds, _FIRST_PAUSE
        while True:
            try:
                response, data = self._exchange(verb, path, body)
                if response.status in _GATEWAY_ERRORS:
                    raise ConnectionError(f"a proxy answers with status {response.status}")
            except (OSError, http.client.HTTPException) as error:
                if time.monotonic() >= deadline:
                    raise ServerUnavailableError(
                        f"{self.url} has not answered for {self.retry_seconds:g} s ({error}). "
                        "Its run may have ended."
                    ) from error
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            if response.status == 200:
                return json.loads(data)
            is_json = response.getheader("Content-Type") == "application/json"
            refusal = json.loads(data) if is_json else {}
            if "retry_after" not in refusal:
                message = refusal.get("error") or data[:200].decode(errors="replace")
                raise RequestError(message, response.status)
            time.sleep(refusal["retry_after"])
            deadline = time.monotonic() + self.retry_seconds

    def _exchange(
        self, verb: str, path: str, body: str | None
    ) -> tuple[http.client.HTTPResponse, bytes]:
        connection = self._take_connection()
        try:
            target = self._address.path.rstrip("/") + path
            connection.request(verb, target, body and body.encode(), self._headers)
            response = connection.getresponse()
            data = response.read()
        except BaseException:
            connection.close()
            self.close()  # The idle connections are as old, so the server has closed them too.
            raise
        with self._lock:
            self._idle.append(connection)
        return response, data

    def _take_connection(self) -> http.client.HTTPConnection:
        if self._pid != os.getpid():  # A forked process would read its parent's answers.
            self._idle, self._lock, self._pid = [], threading.Lock(), os.getpid()
        with self._lock:
            if self._idle:
                return self._idle.pop()
        is_secure = self._address.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        return kind(self._address.netloc, timeout=max(self.retry_seconds, 10))


def _to_list(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent. Give numbers, lists or arrays.")
    return value.tolist()
