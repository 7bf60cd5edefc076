"""What every route passes through: the request id, the API key, and error responses."""

import logging
import secrets
from collections.abc import Awaitable
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...common.errors import RequestError
from ...common.log_fields import about
from ..observability.logs import RequestInfo
from ..observability.metrics import CLIENT_LEFT, COUNTED_PATHS, RouterMetrics
from .errors import anthropic_error, openai_error

log = logging.getLogger(__name__)

_SCOPE_KEY = "warmturn.request"
_HEADERS = {408: {"connection": "close"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def request_info(scope: Scope) -> RequestInfo:
    info: RequestInfo = scope[_SCOPE_KEY]
    return info


class RequestIdMiddleware:
    """Gives every request its id, and counts how it ended.

    It wraps the whole application, so that 401s and Starlette's own 500s pass through it too.
    """

    def __init__(self, app: ASGIApp, metrics: RouterMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        info = scope[_SCOPE_KEY] = RequestInfo(Headers(scope=scope).get("x-request-id", ""))
        complete = False
        id_headers = [b"x-request-id", *[b"request-id"] * is_anthropic(scope)]

        def watch(message: Message) -> Awaitable[None]:  # no coroutine: it runs for each token
            nonlocal complete
            if message["type"] == "http.response.start":
                info.status = message["status"]
                ids = [(name, info.id.encode()) for name in id_headers]
                message["headers"] = [*message["headers"], *ids]
            elif not message.get("more_body"):
                complete = True
            return send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:  # Starlette has answered, and raises it again to have it logged
            log.exception("%s failed", info.id, extra=about(info.id))
        finally:
            if scope["method"] == "POST" and scope["path"] in COUNTED_PATHS:
                self._count(info, scope["path"], info.status if complete else CLIENT_LEFT)

    def _count(self, info: RequestInfo, path: str, status: int) -> None:
        self._metrics.requests.labels(path, status).inc()
        if status not in (200, CLIENT_LEFT):  # the error's message may quote the request
            fields = about(info.id, path=path, status=status, code=info.code)
            cause = f"{status} ({info.code})" if info.code else status
            log.info("%s: %s ended with status %s", info.id, path, cause, extra=fields)


OPEN_PATHS = frozenset({"/health", "/ready", "/metrics", "/"})


class ApiKeyMiddleware:
    """Checks the API key before routing, so that a new route needs it unless it is listed open."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, (api_key or "").encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key`"
        response = error_response(RequestError(message, status=401, code="invalid_api_key"), scope)
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if not self._key or scope["path"] in OPEN_PATHS:
            return True
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(secrets.compare_digest(k.strip().encode("latin-1"), self._key) for k in keys)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def error_response(error: RequestError, scope: Scope) -> Response:
    request_info(scope).code = error.code
    if is_anthropic(scope):
        body = anthropic_error(error) | {"request_id": request_info(scope).id}
    else:
        body = openai_error(error)
    return json_response(body, error.status, _HEADERS.get(error.status))


def is_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, where only the client's header tells them apart."""
    path: str = scope["path"]
    is_shared = path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    return is_shared or path.startswith("/v1/messages")


def internal_error() -> RequestError:
    return RequestError("internal error; the router's log has the details", status=500)


def install_error_handlers(app: FastAPI) -> None:
    """Makes every failure leave as its API's error object, never as FastAPI's own body."""

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path}"
            response = error_response(
                RequestError(message, status=error.status_code), request.scope
            )
            response.headers.update(error.headers or {})
            return response
        return error_response(
            error if isinstance(error, RequestError) else internal_error(), request.scope
        )

    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
