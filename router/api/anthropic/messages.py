"""/v1/messages and /v1/messages/count_tokens."""

import secrets

from fastapi import Response

from ....common.errors import RequestError
from ...chat.conversation import ReplyRules
from ...requests.chat_turn import ChatTurn
from ...requests.prompt import Delta, Prompt, TokenUsage
from ..bodies import parse_for
from ..constraints import read_constraint
from ..errors import anthropic_error
from ..job import Job, JobContext, Json, named_event
from ..middleware import json_response
from ..prompts import chat_prompt
from .blocks import ContentBlocks
from .conversation import MessagesReader
from .schemas import CountTokensBody, MessagesBody


class MessagesJob(Job):
    def __init__(self, model_name: str, body: MessagesBody, prompt: Prompt) -> None:
        super().__init__(f"msg_{secrets.token_hex(12)}", [prompt], body.stream)
        self._model_name, self._max_tokens, self._has_started = model_name, body.max_tokens, False
        thinking = body.thinking if isinstance(body.thinking, dict) else {}
        self._blocks = ContentBlocks(hides_thinking=thinking.get("display") == "omitted")

    @classmethod
    async def create(cls, context: JobContext, body: MessagesBody) -> "MessagesJob":
        model, body.stop = context.model, body.stop_sequences or body.stop

        def read() -> tuple[MessagesReader, ReplyRules]:
            reader = MessagesReader(model, body)
            return reader, reader.rules(read_constraint(body, reader.format()))

        def build() -> Prompt:
            turn = ChatTurn(model, reader.history, records, context.limit)
            return chat_prompt(context, turn, rules, body, "messages", max_tokens=body.max_tokens)

        reader, rules = await context.threads.run(read, linear=True)
        records = await reader.history.find_records(context.fetch)
        return cls(body.model or model.name, body, await context.threads.run(build))

    def whole(self, choices: list[Delta]) -> Json:
        self.events(choices)
        self._blocks.close()
        return self._message() | {"content": self._blocks.blocks} | self._ending()

    def events(self, deltas: list[Delta]) -> bytes:
        start = b"" if self._has_started else self._start()
        return start + b"".join([self._blocks.add(p) for delta in deltas for p in delta.parts])

    def keep_alive(self) -> bytes:
        return self.events([]) + named_event({"type": "ping"})

    def last_events(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._blocks.close() + named_event(ending) + named_event({"type": "message_stop"})

    def failure_events(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def _start(self) -> bytes:
        self._has_started = True
        return named_event({"type": "message_start", "message": self._message()})

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        (choice,) = self.prompts[0].choices
        reason = "stop_sequence" if choice.stop_string else "end_turn"
        if choice.finish == "tool_calls":
            reason = "tool_use"
        elif choice.finish == "length":
            is_full = len(choice.tokens) < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        found = choice.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": found}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out the reused ones. Caching is free, so none is "created"."""
        usage = TokenUsage.of(self.prompts)
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.completion,
            "output_tokens_details": {
                "thinking_tokens": self.prompts[0].choices[0].reasoning_tokens
            },
        }


async def count_tokens(context: JobContext, data: Json) -> Response:
    model, run = context.model, context.threads.run
    reader = await run(lambda: MessagesReader(model, parse_for(model.names, CountTokensBody, data)))
    records = await reader.history.find_records(context.fetch)
    turn = await run(lambda: ChatTurn(model, reader.history, records, context.limit))
    return json_response({"input_tokens": len(turn.tokens)})
