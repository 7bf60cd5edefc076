"""A client's HTTP connection."""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SCOPE_KEY = "warmturn.connection"


class Connection(HttpToolsProtocol):
    """Hangs up on a client that has stopped reading. uvicorn would wait for it for ever."""

    send_timeout: float
    _checking: asyncio.TimerHandle | None = None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_SCOPE_KEY] = self  # type: ignore[literal-required]

    def write_chunk(self, data: bytes) -> bool:
        """Adds to an answer of no declared length, without ASGI's layers and with no task.

        Returns whether the client keeps up. If not, write no more until `send` has waited for it.
        """
        if data and not self.transport.is_closing():
            chunked = self.cycle.chunked_encoding
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
        return self._checking is None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_later()

    def resume_writing(self) -> None:
        self._stop_checking()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_checking()
        super().connection_lost(exc)

    def _check_later(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._checking = self.loop.call_later(self.send_timeout, self._check, unsent)

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() == unsent_before:
            self.transport.abort()
        else:
            self._check_later()

    def _stop_checking(self) -> None:
        if self._checking is not None:
            self._checking.cancel()
            self._checking = None


def connection_class(send_timeout: float) -> type[Connection]:
    return type("Connection", (Connection,), {"send_timeout": send_timeout})


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope[_SCOPE_KEY]
    return connection
