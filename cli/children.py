"""Child processes that cannot outlive their supervisor."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from select import select
from typing import NoReturn

from ..wire.errors import StartupError
from .flags import ENV_PREFIX
from .process import LISTENER_FD, REPORT_FD

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 5.0


@dataclass(frozen=True)
class Child:
    role: str
    process: subprocess.Popen[bytes]
    reports: int

    def describe_exit(self) -> str:
        status = self.process.wait()
        name = f"the {self.role} process (pid {self.process.pid})"
        if status == -signal.SIGKILL:
            return f"{name} was killed, perhaps for lack of memory"
        if status < 0:
            return f"{name} ended with {signal.strsignal(-status)}"
        return f"{name} exited with status {status}"


class Children:
    """Leaving the `with` block stops them all."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *exception: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        deadline = time.monotonic() + _STOP_SECONDS
        # The router was started last. It goes first, so that it does not report lost workers.
        for child in reversed(self._children):
            child.process.terminate()
            try:
                child.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

    def start(
        self,
        role: str,
        arguments: Sequence[str],
        secrets: dict[str, str] | None = None,
        listener: socket.socket | None = None,
    ) -> Child:
        """`secrets` are settings to keep off the command line, which any user can read."""
        reports, child_end = os.pipe()
        inherited = {REPORT_FD: child_end} | ({LISTENER_FD: listener.fileno()} if listener else {})
        # The arguments already hold what the environment and the config file said.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
        environment |= {ENV_PREFIX + name.upper(): value for name, value in (secrets or {}).items()}
        environment |= {name: str(descriptor) for name, descriptor in inherited.items()}
        process = subprocess.Popen(
            # -P: a folder named like one of our imports must not be found in the working directory.
            [sys.executable, "-P", "-m", "warmturn", role, *arguments],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=list(inherited.values()),
            start_new_session=True,  # Ctrl-C is for the supervisor, which stops them in order
            preexec_fn=partial(_die_with, os.getpid(), ctypes.CDLL(None)),
        )
        os.close(child_end)
        self._children.append(Child(role, process, reports))
        return self._children[-1]

    def addresses(self, children: Sequence[Child]) -> list[str]:
        """Wait until all of these listen. Raises StartupError as soon as one cannot."""
        pending, found = {child.reports: child for child in children}, {}
        while pending:
            for descriptor in select(list(pending), [], [])[0]:
                child = pending.pop(descriptor)
                with open(descriptor, encoding="utf-8") as pipe:
                    kind, _, detail = pipe.read().partition(" ")
                if kind != "listening":
                    raise StartupError(detail or child.describe_exit())
                found[descriptor] = detail
        return [found[child.reports] for child in children]

    def watch(self) -> NoReturn:
        """Raises StartupError when any child exits."""
        while True:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            for child in self._children:
                if ended and child.process.pid == ended.si_pid:
                    raise StartupError(child.describe_exit())
            if ended:  # as process 1 of a container, we inherit orphans
                os.waitpid(ended.si_pid, 0)


def _die_with(parent: int, libc: ctypes.CDLL) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
