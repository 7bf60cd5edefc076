"""/v1/chat/completions."""

from dataclasses import replace
from functools import cache

from ...chat.conversation import Arguments, Content, Part, Reasoning, ReplyRules, join_parts
from ...chat.history import History
from ...model import Model
from ...requests.chat_turn import ChatTurn, read_history
from ...requests.prompt import Delta, Prompt
from ..answer import json_array
from ..bodies import invalid
from ..constraints import read_constraint
from ..content import reasoning_wish
from ..job import JobContext, Json
from ..prompts import chat_prompt
from .choices import ChoicesJob, alternatives, finite
from .messages import read_conversation, read_format
from .schemas import ChatBody
from .tools import OpenAiTools


class ChatJob(ChoicesJob):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, model: Model, body: ChatBody, prompt: Prompt) -> None:
        super().__init__(model, body, [prompt], body.top_logprobs)
        self._bytes_of = cache(lambda token: tuple(model.tokenizer.bytes_of(token)))
        self._announced: set[int] = set()  # choices whose role has been streamed

    @classmethod
    async def create(cls, context: JobContext, body: ChatBody) -> "ChatJob":
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        asked = body.token_limit if param == "max_tokens" else body.max_completion_tokens
        if asked == 0:
            raise invalid(param, "it must be at least 1")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs 'logprobs' to be true")
        model, limit = context.model, context.limit

        def read() -> tuple[ReplyRules, History]:
            tools = OpenAiTools(body.tools, nested=True)
            conversation = read_conversation(model, body, tools)
            format = read_format(body.response_format, "response_format", nested=True)
            rules = tools.read_rules(body, read_constraint(body, format))
            return rules, read_history(model, conversation, reasoning_wish(body))

        def build() -> Prompt:
            turn = ChatTurn(model, history, records, limit)
            logprobs = body.top_logprobs if body.logprobs else None
            return chat_prompt(
                context,
                turn,
                rules,
                body,
                "messages",
                max_tokens=asked,
                n=body.n,
                logprobs=logprobs,
            )

        rules, history = await context.threads.run(read, linear=True)
        records = await history.find_records(context.fetch)
        return cls(model, body, await context.threads.run(build))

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

        def entry(index: int) -> Json:
            scores = delta.logprobs[index]
            top = [self._entry(*other) for other in alternatives(scores)]
            return self._entry(delta.tokens[index], finite(scores.chosen)) | {"top_logprobs": top}

        return {"content": json_array(entry, len(delta.tokens)), "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.name_of(token), "logprob": logprob, "bytes": self._bytes_of(token)}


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
