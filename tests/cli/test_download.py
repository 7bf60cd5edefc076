"""The progress of a download, from a hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.forks import Forked

COMMIT = "a" * 40


def hub_of(folder):
    """It serves one model, under any name."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            paths = sorted(folder.iterdir())
            if "/resolve/" in self.path:
                body = (folder / self.path.rpartition("/")[2]).read_bytes()
            elif "/tree/" in self.path:
                listed = [{"path": p.name, "size": p.stat().st_size, "oid": p.name} for p in paths]
                body = json.dumps([each | {"type": "file"} for each in listed]).encode()
            else:
                siblings = [{"rfilename": path.name} for path in paths]
                body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def log_every_chunk():
    from huggingface_hub import constants

    from warmturn.common import progress

    progress._INTERVAL_SECONDS, constants.DOWNLOAD_CHUNK_SIZE = 0, 1 << 16


def test_a_download_logs_lines_and_draws_no_bars(tiny_model, tmp_path):
    with hub_of(tiny_model) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        with Forked("prefill", "org/tiny", "--port=0", env=env, prepare=log_every_chunk) as worker:
            assert worker.address
            log = worker.log
        hub.shutdown()
    percents = [int(each) for each in re.findall(r"INFO downloading: (\d+)% of 1 MiB\n", log)]
    assert percents == sorted(percents)
    assert percents[0] < 50 < percents[-2] < percents[-1] == 100
    assert all(re.match(r"[\d:]{8} prefill ", line) for line in log.splitlines())
