"""Turns what went wrong in a grammar's sandbox into the error that its client gets."""

import signal
from typing import Any

from ...common.errors import RequestError
from ...wire import worker_pb2 as pb
from .matcher import COMPILE_SECONDS, MEMORY_BYTES, TOKEN_SECONDS, Refused
from .sandbox import Sandbox, SandboxEnded


class GrammarError(Exception):
    """A grammar failed, while it was being compiled or in the middle of a reply."""

    def __init__(self, cause: Refused | SandboxEnded, compiling: bool) -> None:
        too_slow = (
            f"compiling it exceeds the limit of {COMPILE_SECONDS} s"
            if compiling
            else f"finding the tokens that may come next exceeds the limit of {TOKEN_SECONDS} s"
        )
        by_signal: dict[int, str] = {
            signal.SIGPROF: too_slow,
            signal.SIGABRT: f"it exceeds the limit of {MEMORY_BYTES >> 20} MiB of memory, "
            "as an object that must contain itself does",
            signal.SIGSEGV: "it nests too deeply, as a long chain of $ref does",
        }
        problem = cause.problem if isinstance(cause, Refused) else by_signal.get(cause.signal)
        super().__init__(problem or "its process was ended")
        self.timed_out = problem is too_slow
        self._is_clients, self._compiling = problem is not None, compiling

    def for_client(self, grammar: pb.Grammar, param: str = "") -> RequestError:
        """Without `param`, it names the grammar's only schema, or else the tools."""
        if not self._is_clients:  # a router resumes the request after a 503
            return RequestError("the grammar's process was ended", status=503, code="grammar_lost")
        named = {schema.param for schema in grammar.schemas}
        param = param or (named.pop() if len(named) == 1 else "tools")
        message = f"'{param}': it cannot be enforced: {self}"
        code = "unsupported_schema" if self._compiling else "invalid_grammar"
        return RequestError(message, param=param, code=code)


async def receive(sandbox: Sandbox) -> Any:
    """The next message of a sandbox that is compiling. Raises GrammarError."""
    try:
        message = await sandbox.receive()
    except SandboxEnded as ending:
        raise GrammarError(ending, compiling=True) from ending
    if isinstance(message, Refused):
        raise GrammarError(message, compiling=True)
    return message
