"""/v1/chat/completions."""

from dataclasses import replace

from ..choice import Delta
from ..model import Model
from .job import Job, Json, alternatives, finite, token_name
from .sampling import read_sampling, token_budget
from .schemas import ChatBody, invalid


class ChatJob(Job):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_param = "messages"
    body: ChatBody

    def __init__(self, model: Model, body: ChatBody, tokens: list[int], limit: int) -> None:
        super().__init__(model, body)
        self._announced: set[int] = set()
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if (asked := getattr(body, param)) == 0:
            raise invalid(param, "it must be at least 1")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs 'logprobs' to be true")
        sampling = read_sampling(model, body)
        sampling.max_tokens = token_budget(
            len(tokens),
            asked=asked,
            default=model.defaults.max_new_tokens,
            min_tokens=body.min_tokens,
            limit=limit,
            param=self.prompt_param,
        )
        if body.logprobs:
            sampling.logprobs = body.top_logprobs
        later_turn = any(message.role == "assistant" for message in body.messages)
        self.add_prompt(tokens, sampling, continues=False, follows_a_reply=later_turn)

    def whole_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text, "refusal": None}
        return self.choice(delta, self._logprobs(delta), message=message)

    def streamed_choices(self, delta: Delta) -> list[Json]:
        """The role, the text and the finish each come in a chunk of their own, as OpenAI's do."""
        chunks, empty = [], Delta(delta.index)
        if delta.index not in self._announced:
            self._announced.add(delta.index)
            chunks.append(self.choice(empty, None, delta={"role": "assistant", "content": ""}))
        if delta.text or delta.logprobs or self.body.return_token_ids:
            going_on = replace(delta, finish=None) if delta.finish else delta
            chunks.append(
                self.choice(going_on, self._logprobs(delta), delta={"content": delta.text})
            )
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
