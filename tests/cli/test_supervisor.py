"""`serve` restarts what dies or stalls, and drains on SIGTERM."""

import errno
import os
import re
import shutil
import signal
import socket

import psutil
import pytest

from tests.support.servers import serve, wait_until


def child(server, role):
    (found,) = (c for c in psutil.Process(server.process.pid).children() if role in c.cmdline())
    return found


def test_children_are_restarted_at_their_addresses_and_sigterm_drains(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serve(folder, "--prefill", 0, "--stall-seconds", 8, "--drain-seconds", 200) as server:
        api = server.api()
        first, answer = api.workers()[0], api.complete([5, 6, 7])["tokens"]

        # The worker freezes, and its first restart fails.
        (folder / "config.json").rename(folder / "away")
        os.kill(first["pid"], signal.SIGSTOP)
        wait_until(lambda: "could not start" in server.log, "a failed restart", 200)
        with socket.socket() as other, pytest.raises(OSError, match=os.strerror(errno.EADDRINUSE)):
            other.bind(("127.0.0.1", int(first["address"].split(":")[1])))
        (folder / "away").rename(folder / "config.json")
        assert f"the decode process (pid {first['pid']}) stalled for 8 s" in server.log
        assert "has no config.json" in server.log
        assert re.findall(r"restarting it in (\S+) s", server.log)[:2] == ["0.25", "0.5"]

        router = child(server, "router")
        router.kill()
        wait_until(lambda: f"router process (pid {router.pid}) was killed" in server.log, "the log")
        assert api.call("/health")[0] == 200  # the connection waits for the next router
        wait_until(lambda: api.call("/ready")[0] == 200, "the restarted worker", 200)
        second = api.workers()[0]
        assert (second["address"], second["id"] != first["id"]) == (first["address"], True)
        assert api.complete([5, 6, 7])["tokens"] == answer

        children = [child(server, "router"), child(server, "decode")]
        options = {"max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = api.client.completions.create(model=api.model, prompt="a", **options)
        for process in (server.process, *children):  # as systemd does
            process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert not any(process.is_running() for process in children)
        assert re.search("decode INFO drained", server.log)
        assert "Traceback" not in server.log
