"""/v1/chat/completions."""

from dataclasses import replace
from datetime import datetime

from ..chat.history import Fetch
from ..chat.parts import Arguments, Content, Part, Reasoning, join_parts
from ..chat.turn import Turn
from ..choice import Delta
from ..generation import Prompt
from ..model import Model
from .choices_job import ChoicesJob, alternatives, finite, token_name
from .job import Json
from .messages import read_conversation
from .schemas import ChatBody, invalid
from .tools import read_format, read_rules
from .turn_prompt import turn_prompt


class ChatJob(ChoicesJob):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, model: Model, body: ChatBody, prompt: Prompt) -> None:
        super().__init__(model, body, [prompt])
        self._announced: set[int] = set()

    @classmethod
    async def create(cls, model: Model, body: ChatBody, fetch: Fetch, limit: int) -> "ChatJob":
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if (asked := getattr(body, param)) == 0:
            raise invalid(param, "it must be at least 1")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs 'logprobs' to be true")
        conversation = read_conversation(body)
        answer = read_format(body.response_format, "response_format", nested=True)
        rules = read_rules(body, conversation.tools, answer, nested=True)
        turn = await Turn.prepare(model, conversation, fetch, datetime.now(), limit)
        prompt = turn_prompt(
            turn, rules, body, choices=body.n, max_tokens=asked, limit=limit, param="messages"
        )
        if body.logprobs:
            prompt.start.sampling.logprobs = body.top_logprobs
        return cls(model, body, prompt)

    def whole_choice(self, delta: Delta) -> Json:
        reply = join_parts(delta.parts)
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in reply.calls]
        return self.choice(delta, self._logprobs(delta), message=message)

    def plain_text(self, delta: Delta) -> str:
        is_plain = len(delta.parts) == 1 and delta.index in self._announced
        return part.text if is_plain and isinstance(part := delta.parts[0], Content) else ""

    def streamed_choices(self, delta: Delta) -> list[Json]:
        """The role, each part and the finish come in a chunk of their own, as OpenAI's do."""
        chunks, empty = [], Delta(delta.index)
        if delta.index not in self._announced:
            self._announced.add(delta.index)
            chunks.append(self.choice(empty, None, delta={"role": "assistant", "content": ""}))
        news = list(map(_streamed, delta.parts))
        if news or delta.logprobs or self.body.return_token_ids:
            first, *others = news or [{"content": ""}]
            going_on = replace(delta, finish=None) if delta.finish else delta
            chunks.append(self.choice(going_on, self._logprobs(delta), delta=first))
            chunks += [self.choice(empty, None, delta=other) for other in others]
        if delta.finish:
            chunks.append(self.choice(replace(empty, finish=delta.finish), None, delta={}))
        return chunks

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.body.logprobs:
            return None
        content = [
            self._entry(token, finite(scores.chosen))
            | {"top_logprobs": [self._entry(*other) for other in alternatives(scores)]}
            for token, scores in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.model.tokenizer.bytes_of(token)
        return {"token": token_name(data), "logprob": logprob, "bytes": list(data)}


def _streamed(part: Part) -> Json:
    if isinstance(part, Content):
        return {"content": part.text}
    if isinstance(part, Reasoning):
        return {"reasoning_content": part.text}
    if isinstance(part, Arguments):
        return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}
    return {"tool_calls": [{"index": part.index, **_call(part.id, part.name, "")}]}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
