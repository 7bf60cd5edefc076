"""One decode worker whose words are known, behind a router for each template."""

import contextlib

import pytest

from tests.support.chat_models import TEMPLATES, write_speaker
from tests.support.servers import Process, wait_until

# No text is tokenized into these phrases, so a reply is reused only if its ids are restored.
SCRIPTS = {
    "=": ["It is", " sunny", " today."],
    "H": [
        "Let me look.\n<tool",
        '_call>\n{"name": "wea',
        'ther", "arguments": {"ci',
        'ty":"Oslo" ,"days":2.0}}\n</tool_call>\n<tool_call>',
        '\n{"arguments": {"city": "Rome"}, ',
        '"name": "time"}\n</tool_call>',
    ],
    "G": [
        '<tool_call>[{"arguments": {"days": 2, "city": "Oslo"}, "name": "weather"}',
        ', {"name": "time", "arguments": {"city": "Rome"}}]',
    ],
    "L": [
        "<|python_tag|>",
        '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}; ',
        '{"type": "function", "name": "time", "parameters": {"city": "Rome"}}',
    ],
    "M": [
        "[TOOL_CALLS]",
        ' [{"name": "weather", "arguments": {"city": "Oslo", "days": 2}, "id": "abcdefghi"},',
        ' {"name": "time", "arguments": {"city": "Rome"}}]',
    ],
    "T": ["<think>\nThey", " ask.\n</th", "ink>\n\nYes", ", indeed."],
    "C": [
        '<tool_call>{"name": "files__read", "arguments": {"path": "a"}}</tool_call>',
        '<tool_call>{"name": "list", "arguments": {}}</tool_call><tool_call>{"name": "note", '
        '"arguments": {"text": "a\\nb"}}</tool_call>',
        '<tool_call>{"name": "tool_search", "arguments": {"query": "mail"}}</tool_call>',
    ],
    "J": ['{"city', '": "Rome', '"}'],
}


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """Gives the API of a router with the named template. Each `copy` is another process."""
    folder = write_speaker(tmp_path_factory.mktemp("speaker"), SCRIPTS)
    routers = {}
    with contextlib.ExitStack() as stack:
        decode = stack.enter_context(Process("decode", folder, "--port", 0, "--kv-tokens", 32768))

        def router(template, copy=0, flags=(), key=None):
            if (name := (template, copy, flags)) not in routers:
                path = folder / f"{template}.jinja"
                path.write_text(TEMPLATES[template])
                own = ["--port", 0, "--decode-at", decode.address, "--chat-template", path]
                process = stack.enter_context(Process("router", folder, *own, *flags))
                api = routers[name] = process.api(key)
                api.router, api.worker = process, decode
                wait_until(lambda: api.call("/ready")[0] == 200, "the router to be ready")
            return routers[name]

        yield router
        for api in routers.values():
            api.wait_idle()
