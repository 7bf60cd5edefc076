"""Runs inside a router before it starts: lists its routes, and makes its tokenizer misbehave."""

import asyncio
import json
import time

from tests.support.faults import Gate
from warmturn.router import server
from warmturn.router.text.tokenizer import Tokenizer


def install(folder):
    """A text with "wait" waits at the gate `tokenizer`. One with "raise" raises an exception that
    quotes it, and one with "later" leaves that to a task and to a callback.
    """
    create_app, encode, gate = server.create_app, Tokenizer.encode, Gate(folder, "tokenizer")
    loops = []

    def listed_app(*arguments):
        app = create_app(*arguments)
        routes = {route.path: sorted(route.methods) for route in app.routes}
        (folder / "routes.json").write_text(json.dumps(routes))
        loops.append(asyncio.get_running_loop())
        return app

    def faulty_encode(tokenizer, text, *options):
        while "wait" in text and gate.blocks():
            time.sleep(0.01)
        if "raise" in text:
            _fail(text)
        if "later" in text:
            loops[0].call_soon_threadsafe(_fail, text)
            loops[0].call_soon_threadsafe(asyncio.ensure_future, asyncio.to_thread(_fail, text))
        return encode(tokenizer, text, *options)

    server.create_app, Tokenizer.encode = listed_app, faulty_encode


def _fail(text):
    raise KeyError(text) from ValueError(text)
