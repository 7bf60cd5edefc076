"""A worker's HTTP probes. They have threads of their own, so they answer whatever else is stuck."""

import contextlib
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from ..wire import worker_pb2 as pb

_IDLE_POLL_SECONDS = 3600.0  # only a shutdown would need the poll, and the process exits instead


def serve_probes(listener: socket.socket, phase: Callable[[], pb.Phase]) -> None:
    """Answer on `listener` until the process exits."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            now = phase()
            passes = {"/health": now != pb.STALLED, "/ready": now == pb.READY}
            if (passed := passes.get(self.path.partition("?")[0])) is None:
                self.send_error(404)
                return
            self.send_response(200 if passed else 503)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(pb.Phase.Name(now).lower().encode() + b"\n")

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    server = ThreadingTCPServer(listener.getsockname(), Probe, bind_and_activate=False)
    server.socket.close()
    server.socket, server.daemon_threads = listener, True
    threading.Thread(
        target=server.serve_forever, args=[_IDLE_POLL_SECONDS], name="probes", daemon=True
    ).start()
