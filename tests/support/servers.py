"""Starts real Warmturn processes on loopback, and talks to them."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai

_SHOWN_CHARACTERS = 20_000
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class Process:
    """One `warmturn` command. Leaving the `with` block stops it."""

    def __init__(self, *arguments, env=None, python=sys.executable, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMTURN_")}
        self._log.touch()
        # Most tests compare with fp32 oracles. Those of the default arithmetic ask for it.
        inherited["WARMTURN_COMPUTE_DTYPE"] = "float32"
        self.process = self._start(list(map(str, arguments)), inherited | (env or {}), python, cwd)
        self._pattern = r"ready at http://(\S+)" if arguments[0] == "serve" else None

    def _start(self, arguments, env, python, cwd):
        with self._log.open("w") as log:
            return subprocess.Popen(
                [python, "-m", "warmturn", *arguments],
                stdout=log,
                stderr=log,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        log = self.close()
        print(log[-_SHOWN_CHARACTERS:])  # pytest shows it if the test fails

    def close(self):
        """Returns all that it logged."""
        self.process.send_signal(signal.SIGINT)
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        self.process.kill()
        self.process.wait()
        with self._folder:
            return self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        """Waits until the process listens."""

        def found():
            assert self.process.poll() is None, self.log
            return re.search(self._pattern or r"listens on (?:http://)?([\d.]+:\d+)", self.log)

        return wait_until(found, "the process to listen", seconds=280)[1]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def probe(self, path):
        """The status and text from a worker that has a --probe-port."""
        found = wait_until(lambda: re.search(r"probes are at (\S+)\n", self.log), "the probes")
        try:
            response = _DIRECT.open(found[1] + path, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode().strip()

    def api(self, key=None):
        return Api(f"http://{self.address}", key)


def serve(model, *flags, **options):
    return Process("serve", model, "--port", 0, *flags, **options)


class Api:
    def __init__(self, url, key=None):
        self.url, self._key = url, key
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        self.model = self.client.models.list().data[0].id

    def call(self, path, body=None, method=None, authorize=True, headers=()):
        """Returns the status, the headers and the text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        key = {"authorization": f"Bearer {self._key}"} if self._key and authorize else {}
        headers = key | dict(headers)
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = _DIRECT.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def json(self, path, body=None):
        status, _, text = self.call(path, body)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, **fields):
        """A greedy completion: its body, with the route, the worker and choice 0's tokens added."""
        defaults = {
            "temperature": 0,
            "max_tokens": 12,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        status, headers, text = self.call("/v1/completions", {"prompt": prompt} | defaults | fields)
        assert status == 200, text
        body = json.loads(text)
        return body | {
            "route": headers["x-warmturn-route"],
            "decode": headers["x-warmturn-decode"],
            "tokens": body["choices"][0]["token_ids"],
            "cached": body["usage"]["prompt_tokens_details"]["cached_tokens"],
        }

    @contextlib.contextmanager
    def abandoned(self, prompt, **fields):
        """A completion whose client hangs up at the end of the block."""
        host, port = self.url.removeprefix("http://").split(":")
        data = json.dumps({"prompt": prompt, "ignore_eos": True} | fields).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(head.encode() + data)
            yield

    def kv(self, state, role=None):
        return sum(worker["kv"][state] for worker in self.workers(role))

    def workers(self, role=None):
        return [w for w in self.json("/status")["workers"] if role in (None, w["role"])]

    def total(self, counter, role=None):
        return sum(worker[counter] for worker in self.workers(role))

    def wait_idle(self):
        """Every page returns, and the states add up to the pool."""

        def idle():
            live = [worker for worker in self.workers() if worker["state"] != "unreachable"]
            for kv in (worker["kv"] for worker in live):
                assert sum(kv.values()) == 2 * kv["total"]
            return not any(w["kv"]["in_use"] or w["kv"]["held"] or w["waiting"] for w in live)

        wait_until(idle, "pages to be released")
