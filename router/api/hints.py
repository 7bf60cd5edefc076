"""Reads what coding agents say of a request in its headers."""

import contextlib
from collections.abc import Mapping

import orjson

from ..chat.history import digest
from ..requests.prompt import AgentHints

_CLAUDE = "x-claude-code-"


def is_codex(headers: Mapping[str, str]) -> bool:
    return headers.get("originator", "").startswith("codex") or "x-codex-window-id" in headers


def read_hints(headers: Mapping[str, str], cache_salt: str, follows_a_reply: bool) -> AgentHints:
    """A session is hashed with the salt, so that no tenant can release another's pins."""
    if id_ := headers.get(_CLAUDE + "session-id"):
        session = digest([cache_salt, id_, headers.get(_CLAUDE + "agent-id")])
        kind = headers.get(_CLAUDE + "request-class")
        is_compacted = headers.get(_CLAUDE + "context-compacted", "0") not in ("0", "false")
        supersedes = session if is_compacted and kind != "auxiliary" else b""
        return AgentHints(
            session, supersedes, kind in ("auxiliary", "compaction"), kind == "auxiliary"
        )
    # Codex numbers a thread's contexts, and starts the next one when it compacts.
    thread, _, window = headers.get("x-codex-window-id", "").rpartition(":")
    if not (thread and window.isascii() and window.isdecimal() and len(window) < 10):
        return AgentHints()
    kind = "turn"
    with contextlib.suppress(orjson.JSONDecodeError, TypeError, KeyError):
        kind = orjson.loads(headers.get("x-codex-turn-metadata", ""))["request_kind"]
    session, before = (digest([cache_salt, thread, int(window) - back]) for back in (0, 1))
    is_compacted = int(window) > 0 and not follows_a_reply
    return AgentHints(session, before if is_compacted else b"", is_last=kind == "compaction")
