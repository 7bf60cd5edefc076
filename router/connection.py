"""A client's HTTP connection."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def connection_class(send_timeout: float) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        """Hangs up on a client that has stopped reading. uvicorn would wait for it for ever."""

        _checking: asyncio.TimerHandle | None = None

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
            self._checking = self.loop.call_later(send_timeout, self._check, unsent)

        def _check(self, unsent_before: int) -> None:
            if self.transport.get_write_buffer_size() == unsent_before:
                self.transport.abort()
            else:
                self._check_later()

        def _stop_checking(self) -> None:
            if self._checking is not None:
                self._checking.cancel()

    return Connection
