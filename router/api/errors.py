"""An error in the shape of each API."""

from typing import Any

from ...common.errors import RequestError
from ..limits import CONTEXT_CODE, ContextOverflow

# On this code, the anthropic package sends its request again with the whole conversation.
THREAD_CODE = "thread_unsupported_request"

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {408: "timeout_error", 500: "api_error", 503: "overloaded_error"}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(
        error.status, "server_error" if error.status >= 500 else "invalid_request_error"
    )
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: RequestError) -> dict[str, Any]:
    message = error.message
    # Claude Code compacts on these words, and reads the two numbers.
    if isinstance(error, ContextOverflow):
        tokens = error.tokens or f"at least {error.limit + 1}"
        message = f"prompt is too long: {tokens} tokens > {error.limit} maximum"
    elif error.code == CONTEXT_CODE:
        message = f"prompt is too long: {message}"
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": THREAD_CODE}} if error.code == THREAD_CODE else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
