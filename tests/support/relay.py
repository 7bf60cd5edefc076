"""A network path to a worker, which a test can cut."""

import contextlib
import socket
import threading


class Relay:
    """Forwards loopback connections to `worker`, and stands in for it as a router's argument."""

    def __init__(self, worker):
        self._worker = worker
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets, self._silenced = [], set()
        self._open = True

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in self._sockets:
            connection.close()

    def cut(self, silently=False):
        """Connections end, or silently carry nothing ever again. New ones end until `mend`."""
        with self._lock:
            self._open = False
            for connection in self._sockets:
                if silently:
                    self._silenced.add(connection)
                else:
                    _shut(connection)

    def mend(self):
        self._open = True

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    self._sockets.append(near)
                    if not (self._open and self._connect(near)):
                        _shut(near)

    def _connect(self, near):
        try:
            far = socket.create_connection(("127.0.0.1", self._worker.port))
        except OSError:
            return False
        self._sockets.append(far)
        for source, target in ((near, far), (far, near)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=(source, target), daemon=True).start()
        return True

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    target.sendall(data)
        if source not in self._silenced:
            _shut(target)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
