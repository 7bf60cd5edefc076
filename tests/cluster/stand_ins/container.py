"""Runs a command as a container would: process 1, with no privileges and a read-only root.

This machine's Python and this checkout stand in for the image.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.cluster.stand_ins.network import GATEWAY
from tests.support.tools import tool

_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives"]
_PYTHON = [Path(__file__).parents[3], Path(sys.prefix).resolve(), Path(sys.base_prefix)]
_IMAGE_ENV = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "USER": "warmturn", "LANG": "C.UTF-8"} | {
    name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ
}


class Container:
    def __init__(self, host, folder, command, env, mounts, user, search=()):
        """`mounts` has a folder or a file, where it appears, and whether it is read-only."""
        self.host, self._log = host, folder / "log"
        searching = f"search {' '.join(search)}\noptions ndots:5\n" if search else ""
        files = {
            "resolv.conf": f"nameserver {GATEWAY}\n{searching}",
            "hosts": f"127.0.0.1 localhost\n{host.address} {folder.name}\n",
        }
        options = ["--unshare-user", "--uid", user, "--gid", user, "--cap-drop", "ALL"]
        options += ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--die-with-parent"]
        options += ["--unshare-uts", "--hostname", folder.name, "--proc", "/proc", "--dev", "/dev"]
        for name, text in files.items():
            (folder / name).write_text(text)
            options += ["--ro-bind", folder / name, f"/etc/{name}"]
        for source, target, read_only in mounts:
            options += ["--ro-bind" if read_only else "--bind", source, target]
        for path in [*_SYSTEM, *_PYTHON]:
            options += ["--ro-bind-try", path, path]
        options += ["--remount-ro", "/", "--chdir", "/", "--clearenv"]
        for name, value in (_IMAGE_ENV | env).items():
            options += ["--setenv", name, value]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*host.enter, tool("bwrap"), *map(str, options), *command], stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def exit_code(self):
        return self._process.poll()

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.exit_code is None:
                for first in psutil.Process(self._process.pid).children():
                    first.send_signal(number)

    def wait(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.exit_code

    def kill(self):
        self._process.kill()
        self._process.wait()
