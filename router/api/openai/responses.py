"""/v1/responses: from a request to a turn, and the response object."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import orjson

from ....common.errors import RequestError
from ...chat.conversation import Call, Conversation, Message, ReplyRules
from ...chat.tool_formats.base import to_json
from ...limits import CONTEXT_CODE
from ...requests.chat_turn import ChatTurn, read_history
from ...requests.prompt import Choice, Delta, TokenUsage, TurnEnd
from ..bodies import invalid
from ..constraints import read_constraint
from ..content import LeftOutMedia, reasoning_wish, template_variables
from ..hints import is_codex
from ..job import Job, JobContext, Json, StreamedError
from ..prompts import chat_prompt
from .messages import read_format
from .response_input import find_references, read_items, read_list
from .response_items import ResponseItems, response_event
from .response_store import ResponseStore, deserialize, serialize
from .schemas import ResponsesBody
from .tools import OpenAiTools, custom_input
from .truncation import truncated_turn

_FUNCTION_DEFAULTS: Json = {"type": "function", "description": "", "strict": False}
_FUNCTION_DEFAULTS |= {"parameters": {"type": "object", "properties": {}}}


class ResponseJob(Job):
    def __init__(
        self,
        context: JobContext,
        body: ResponsesBody,
        turn: ChatTurn,
        tools: OpenAiTools,
        rules: ReplyRules,
        carried: Sequence[Message],
    ) -> None:
        """A later response that names this one starts from `carried` and this one's reply."""
        prompt = chat_prompt(context, turn, rules, body, "input", max_tokens=body.max_output_tokens)
        prompt = replace(prompt, end_turn=self._end_turn)
        super().__init__(_new_id(), [prompt], body.stream)
        self._body, self._turn, self._origins, self._stored = body, turn, tools.origins, body.store
        self._store = ResponseStore(context.fetch, body.cache_salt)
        # Serialized now, in a thread, since the reply ends on the event loop.
        self._carried = orjson.dumps(tools.loaded) + serialize(carried) if body.store else b""
        self._completed_at = 0
        self._items = self._new_items(body.stream)
        for event in ("created", "in_progress") if body.stream else ():
            self._items.announce(event, {"response": self._response("in_progress", [])})

    @classmethod
    async def create(cls, context: JobContext, body: ResponsesBody) -> "ResponseJob":
        try:
            return await cls._create(context, body)
        except RequestError as error:
            # Codex knows this event as a full context, and shows a 400's raw body to its user.
            if not (error.code == CONTEXT_CODE and body.stream and is_codex(context.headers)):
                raise
            response = {"id": _new_id(), "object": "response", "status": "failed", "output": []}
            failed = response | {"error": {"code": error.code, "message": error.message}}
            raise StreamedError(error, response_event("failed", 0, {"response": failed})) from error

    @classmethod
    async def _create(cls, context: JobContext, body: ResponsesBody) -> "ResponseJob":
        model, run, limit = context.model, context.threads.run, context.limit
        store, previous = ResponseStore(context.fetch, body.cache_salt), body.previous_response_id
        body.check_supported()
        items = read_list(body.input)
        references = await run(lambda: find_references(items), linear=True)
        stored = await store.conversation(previous) if previous else b"[[]]"
        referenced = await store.referenced(references)
        is_linear = not (previous or references)

        def read() -> tuple[OpenAiTools, ReplyRules, list[Message], Conversation]:
            tools, media = OpenAiTools(body.tools, nested=False), LeftOutMedia()
            loaded, carried = deserialize(stored)
            tools.load_all(loaded, "previous_response_id")
            carried += read_items(items, referenced(), carried, tools, media)
            media.check(carried, bool(body.tools))
            format = read_format(body.text.format, "text.format", nested=False)
            rules = tools.read_rules(body, read_constraint(body, format))
            instructions = Message("system", body.instructions or "", param="instructions")
            if not (messages := [instructions] * bool(body.instructions) + carried):
                raise invalid("input", "there is nothing to respond to")
            variables = template_variables(body)
            return (
                tools,
                rules,
                carried,
                Conversation(messages, tools.listed, variables, True, body.cache_salt),
            )

        async def build(conversation: Conversation) -> ChatTurn:
            with _naming_input():
                wish = reasoning_wish(body)
                history = await run(lambda: read_history(model, conversation, wish), is_linear)
                records = await history.find_records(context.fetch)
                return await run(lambda: ChatTurn(model, history, records, limit))

        tools, rules, carried, conversation = await run(read, is_linear)
        if body.truncation == "auto":
            turn = await truncated_turn(context, conversation, body.max_output_tokens, build)
        else:
            turn = await build(conversation)
        return await run(
            lambda: cls(context, body, turn, tools, rules, carried), is_linear and not body.tools
        )

    def whole(self, choices: list[Delta]) -> Json:
        self.events(choices)
        return self._finish(self._items)

    def events(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            for part in delta.parts:
                self._items.add(part)
        return self._items.take_events()

    def keep_alive(self) -> bytes:
        """An event, since a comment does not reset Codex's idle timer."""
        self._items.announce("in_progress", {"response": self._response("in_progress", [])})
        return self._items.take_events()

    def last_events(self) -> bytes:
        response = self._finish(self._items)
        self._items.announce(response["status"], {"response": response})
        return self._items.take_events()

    def failure_events(self, error: RequestError) -> bytes:
        self._stored = False
        self._items.close("incomplete")
        failure = {"error": {"code": "server_error", "message": error.message}}
        response = self._response("failed", self._items.items) | failure
        self._items.announce("failed", {"response": response})
        return self._items.take_events()

    def _new_items(self, streams: bool) -> ResponseItems:
        seals = "reasoning.encrypted_content" in self._body.include
        return ResponseItems(self.id, self._origins, seals, streams)

    def _end_turn(self, choice: Choice) -> TurnEnd:
        """Adds the stored response to the turn's records."""
        reply, self._completed_at = choice.message(), int(time.time())
        reply = replace(reply, calls=tuple(map(self._as_sent_back, reply.calls)))
        end = self._turn.end(choice, reply)
        if not self._stored:
            return end
        items = self._new_items(streams=False)  # a stream has not been given its last parts yet
        for part in choice.parts():
            items.add(part)
        stored = self._store.records(self._finish(items), self._carried + serialize([reply]))
        self._stored = bool(stored)
        return replace(end, records={**end.records, **stored})

    def _as_sent_back(self, call: Call) -> Call:
        if (origin := self._origins.get(call.name)) and origin.item == "custom_tool_call":
            return replace(call, arguments=to_json({"input": custom_input(call.arguments)}))
        return call

    def _finish(self, items: ResponseItems) -> Json:
        (choice,), usage = self.prompts[0].choices, TokenUsage.of(self.prompts)
        cut = choice.finish == "length"
        status = "incomplete" if cut else "completed"
        items.finish(status)
        return self._response(status, items.items) | {
            "completed_at": None if cut else self._completed_at,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                # Clients require `cache_write_tokens`, which is for billing.
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _response(self, status: str, output: list[Json]) -> Json:
        body, sampling = self._body, self.prompts[0].sampling
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": body.model or self._turn.model.name,
            "status": status,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": self._stored,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": list(map(_echoed, body.tools)),
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": {"type": "text"} | body.text.format},
            "truncation": body.truncation,
            "metadata": body.metadata,
        }


def _new_id() -> str:
    return f"resp_{secrets.token_hex(24)}"


def _echoed(tool: Json) -> Json:
    """Clients' types require all of a function's fields. An MCP server's secrets are not kept."""
    secret = "authorization", "headers"
    given = {
        name: value for name, value in tool.items() if value is not None and name not in secret
    }
    return _FUNCTION_DEFAULTS | given if given.get("type", "function") == "function" else given


@contextlib.contextmanager
def _naming_input() -> Iterator[None]:
    """Makes an error about chat's `messages` name this route's `input`."""
    try:
        yield
    except RequestError as error:
        error.param, error.message = "input", error.message.replace("'messages'", "'input'", 1)
        raise
