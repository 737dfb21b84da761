"""The HTTP routes: authentication, the limit on size, parsing, errors and the OpenAPI page."""

from __future__ import annotations

import codecs
import hashlib
import hmac
import math
from typing import Any, TypeVar

import pydantic
import pydantic_core
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from benchmarl import __version__
from benchmarl.errors import ConfigError, ObservationError
from benchmarl.serving import messages
from benchmarl.serving.messages import EpisodeRequest, Message, Refused
from benchmarl.serving.service import PolicyService

Body = TypeVar("Body", bound=Message)

# Each route within an episode, with its request and its answer. The most frequent are tried first.
_EPISODE_ROUTES: dict[str, tuple[type[EpisodeRequest], type[Message]]] = {
    "get_action": (messages.GetAction, messages.Actions),
    "log_returns": (messages.LogReturns, messages.Acknowledged),
    "log_action": (messages.LogAction, messages.Acknowledged),
    "end_episode": (messages.EndEpisode, messages.Acknowledged),
}
_EPISODE_PARAMETER = {
    "name": "episode",
    "in": "path",
    "required": True,
    "schema": {"type": "string"},
}


def build_app(service: PolicyService, token: str | None, max_request_bytes: int) -> FastAPI:
    """Return the application. All routes need `token`, except the page that describes them.

    The routes parse their own bodies, so that nothing is read before the token has been checked.
    """
    app = FastAPIOffline(
        title="A served policy",
        description="Start an episode, ask for actions, report rewards, and end the episode. "
        "To try a request here, give *Authorize* the token. The server has printed where it is.",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},  # The page would send its schema elsewhere.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"4XX": {"model": messages.Refusal, "description": "The request is refused."}},
        exception_handlers=dict.fromkeys(
            (Refused, ObservationError, ConfigError, HTTPException, ClientDisconnect), _refuse
        ),
    )

    def add_episode_route(name: str, kind: type[EpisodeRequest], answer: type[Message]) -> None:
        async def handle(request: Request) -> Response:
            _authenticate(request, token)
            body = await _read_body(request, max_request_bytes)
            digest = hashlib.blake2b(body, digest_size=8, person=name.encode()).hexdigest()
            episode = request.path_params["episode"]
            return _respond(await service.answer(episode, _parse(kind, body), digest))

        description = _describe_route(name, kind, answer)
        description["openapi_extra"]["parameters"] = [_EPISODE_PARAMETER]
        app.post(f"/episodes/{{episode}}/{name}", **description)(handle)

    for name, (kind, answer) in _EPISODE_ROUTES.items():
        add_episode_route(name, kind, answer)

    @app.post(
        "/episodes", **_describe_route("start_episode", messages.StartEpisode, messages.Started)
    )
    async def start_episode(request: Request) -> Response:
        _authenticate(request, token)
        body = await _read_body(request, max_request_bytes)
        return _respond(await service.start(_parse(messages.StartEpisode, body or b"{}")))

    @app.get("/spaces", operation_id="get_spaces")
    async def get_spaces(request: Request) -> Response:
        """Lists each group's agents and spaces, and the server's limits."""
        _authenticate(request, token)
        return _respond(service.describe())

    schema = app.openapi()  # FastAPI keeps it, with these additions.
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    # The page lists the routes in the order in which a client calls them.
    schema["paths"] = dict.fromkeys(["/spaces", "/episodes"]) | schema["paths"]
    return app


def _describe_route(name: str, kind: type[Message], answer: type[Message]) -> dict[str, Any]:
    content = {"application/json": {"schema": kind.model_json_schema()}}
    return {
        "name": name,
        "operation_id": name,
        "description": kind.__doc__,
        "response_model": answer,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def _authenticate(request: Request, token: str | None) -> None:
    if token is None:
        # Any web page can make a browser send requests to loopback, but cannot hide that it does.
        origin = request.headers.get("origin")
        host, port = request.scope["server"]
        own = (f"http://{name}:{port}" for name in (host, f"[{host}]", "localhost"))
        if origin is not None and origin not in own:
            raise Refused(403, "A server without a token takes no requests from other web pages.")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Refused(401, "The token is missing. Send the header Authorization: Bearer TOKEN.")
    if not hmac.compare_digest(given.strip().encode(), token.encode()):
        raise Refused(401, "The token is wrong. The server has said where it keeps its own.")


async def _read_body(request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    if (announced := int(request.headers.get("content-length", 0))) <= limit:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                break
            chunks.append(chunk)
    if max(announced, size) > limit:
        raise Refused(413, f"The request is larger than max_request_bytes, which is {limit:,}.")
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


def _parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = ".".join(map(str, first["loc"]))[:100] or "The body"
        status = 400 if first["type"] == "json_invalid" else 422
        raise Refused(status, f"{place}: {first['msg']}.") from None


async def _refuse(request: Request, error: Exception) -> Response:
    status, content, headers = 422, dict[str, Any](error=str(error)), {}
    if isinstance(error, ClientDisconnect):  # Nobody is left to read this.
        status = 400
    elif isinstance(error, HTTPException):
        status, headers = error.status_code, dict(error.headers or {})
        content["error"] = f"{error.detail}. The page /docs lists the routes and their methods."
    elif isinstance(error, Refused):
        status = error.status
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if error.retry_after is not None:
            content["retry_after"] = error.retry_after
            headers["Retry-After"] = str(math.ceil(error.retry_after))  # It takes no fractions.
    return _respond(content, status, headers)


def _respond(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content), status, headers, "application/json")
