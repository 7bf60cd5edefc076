"""What every server process does at its start and its end, alone or under `serve`."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

from ..wire.errors import StartupError

# `serve` gives each child a pipe to report on, and the router its listening socket.
REPORT_FD = "_WARMTURN_REPORT_FD"
LISTENER_FD = "_WARMTURN_LISTENER_FD"


def set_up(role: str, log_level: str) -> None:
    # Until there is something to stop in order, Ctrl-C must not wait for a download or a load.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    pattern = f"%(asctime)s {role} %(levelname)s %(message)s"
    logging.basicConfig(format=pattern, datefmt="%H:%M:%S", level=logging.WARNING)
    logging.getLogger("warmturn").setLevel(log_level.upper())
    # gRPC's core would repeat, at length, failures that we report ourselves.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Workers share cores. torch's threads would spin between operations, starving each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's would too
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def inherited_listener() -> socket.socket | None:
    descriptor = os.environ.get(LISTENER_FD)
    return socket.socket(fileno=int(descriptor)) if descriptor else None


def report_listening(address: str) -> None:
    _report(f"listening {address}")


def run(server: Coroutine[Any, Any, None]) -> NoReturn:
    import uvloop

    try:
        uvloop.run(server)
    except StartupError as error:
        if not _report(f"error {error}"):
            raise
        os._exit(1)
    # A normal exit would wait for a step that nobody needs, and for NIXL to hear from dead peers.
    sys.stderr.flush()
    os._exit(0)


def _report(message: str) -> bool:
    """Returns whether `serve` is there to hear it."""
    if descriptor := os.environ.pop(REPORT_FD, None):
        with open(int(descriptor), "w", encoding="utf-8") as pipe:
            pipe.write(message)
    return bool(descriptor)
