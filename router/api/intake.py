"""What every request passes before its route sees it: the API key, and the limits on its body."""

import codecs
import secrets
from typing import Any

import orjson
from fastapi import Request
from starlette.requests import ClientDisconnect

from ...wire.errors import RequestError

MAX_BODY_BYTES = 32 << 20


class Intake:
    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key

    def authorize(self, request: Request) -> None:
        if not self._api_key:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise RequestError(message, status=401, code="invalid_api_key")

    async def read(self, request: Request) -> dict[str, Any]:
        self.authorize(request)
        body = bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    message = f"the body exceeds {MAX_BODY_BYTES >> 20} MiB"
                    raise RequestError(message, status=413, code="body_too_large")
            data = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
        except ClientDisconnect as error:
            raise RequestError("the body was cut off") from error
        except orjson.JSONDecodeError as error:
            raise RequestError(
                f"the body is not valid JSON: {error}", code="invalid_json"
            ) from error
        if not isinstance(data, dict):
            raise RequestError("the body must be a JSON object", code="invalid_json")
        return data
