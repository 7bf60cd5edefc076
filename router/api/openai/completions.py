"""/v1/completions."""

from array import array
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any

from ....wire import worker_pb2 as pb
from ...chat.conversation import ReplyRules
from ...chat.grammar import completion_grammar
from ...limits import (
    MAX_BATCH_BIASES,
    MAX_BATCH_GRAMMAR_BYTES,
    MAX_ECHO_CHARACTERS,
    MAX_PROMPTS,
    MAX_REQUEST_TOKENS,
    check_text,
    over_limit,
)
from ...model import Model
from ...requests.prompt import Choice, Delta, Prompt
from ...text.detokenizer import Detokenizer
from ...text.stop_strings import StopStrings
from ..answer import json_array
from ..bodies import invalid, unsupported
from ..constraints import read_constraint
from ..job import JobContext, Json
from ..prompts import (
    check_prompt,
    decode_prompt,
    encode_prompt,
    grammar_end,
    read_sampling,
    stop_strings,
    token_budget,
)
from .choices import ChoicesJob, alternatives, finite
from .messages import read_format
from .schemas import CompletionBody

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route only


class CompletionJob(ChoicesJob):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, model: Model, body: CompletionBody, limit: int) -> None:
        given = _read_prompts(model, body, limit)
        if len(given) * len(body.logit_bias) > MAX_BATCH_BIASES:
            raise over_limit("logit_bias", MAX_BATCH_BIASES, "entries times prompts")
        format = read_format(body.response_format, "response_format", nested=True)
        answer, asked = read_constraint(body, format), body.token_limit
        if body.suffix:
            raise unsupported("suffix", "fill-in-the-middle")
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "a best_of other than n")
        if asked == 0 and not body.echo:
            raise invalid("max_tokens", "it must be at least 1, unless 'echo' is true")
        common = read_sampling(model, body, body.logprobs)
        common.prompt_logprobs = body.echo and body.logprobs is not None
        grammar = None
        if answer:
            grammar = completion_grammar(
                answer, grammar_end(model, common, ReplyRules(answer=answer))
            )
            if len(given) * grammar.ByteSize() > MAX_BATCH_GRAMMAR_BYTES:
                raise over_limit(answer.param, MAX_BATCH_GRAMMAR_BYTES, "bytes times prompts")
        self._texts: list[str] = []  # of each prompt
        self._echo_offsets: list[Sequence[int]] = []  # where each prompt's tokens start in its text
        self._begun: set[int] = set()  # choices whose first chunk, with any echo, has been made
        needs_text = body.echo or body.logprobs is not None
        stops = StopStrings(()) if answer else stop_strings(body)
        prompts: list[Prompt] = []
        characters = 0
        for number, (tokens, text) in enumerate(given):
            sampling = copy(common)
            sampling.max_tokens = token_budget(
                body, len(tokens), asked, _DEFAULT_MAX_TOKENS, limit, "prompt"
            )
            check_prompt(model, tokens, "prompt")
            # The answer continues the prompt's text, so it keeps its leading space.
            continuing = partial(Detokenizer, model.tokenizer, body.skip_special_tokens, tokens)
            choices = [
                Choice(number * body.n + index, continuing(), stops.for_choice(), body.min_tokens)
                for index in range(body.n)
            ]
            # Nothing in a completion says whether it is a later turn. A batch is taken not to be.
            prompt = Prompt(tokens, sampling, choices, body.cache_salt, grammar)
            prompt.may_be_later_turn = len(given) == 1
            prompt.flexible = sampling.max_tokens < (asked or 0)
            prompts.append(prompt)
            if text is None:
                text = decode_prompt(model, tokens, "prompt") if needs_text else ""
            self._texts.append(text)
            # A token may have hundreds of characters, and each choice has its own echo.
            characters += len(text) * (body.n if body.echo else 1)
            if characters > MAX_ECHO_CHARACTERS:
                raise over_limit("prompt", MAX_ECHO_CHARACTERS, "characters in all")
        top = body.logprobs or 0
        echoed = sum(len(tokens) for tokens, _ in given) * body.n if body.echo else 0
        super().__init__(model, body, prompts, top, echoed * (1 + top))
        if common.prompt_logprobs:
            self._echo_offsets += map(self._offsets, [p.tokens for p in prompts], self._texts)

    @classmethod
    async def create(cls, context: JobContext, body: CompletionBody) -> "CompletionJob":
        return await context.threads.run(lambda: cls(context.model, body, context.limit))

    def whole_choice(self, delta: Delta) -> Json:
        number = delta.index // self.body.n
        echo = self.body.echo and delta.index not in self._begun
        self._begun.add(delta.index)
        logprobs = None if self.body.logprobs is None else self._logprobs(number, delta, echo)
        return self.choice(delta, logprobs, text=(self._texts[number] if echo else "") + delta.text)

    def plain_text(self, delta: Delta) -> str:
        return delta.text if delta.index in self._begun else ""

    def streamed_choices(self, delta: Delta) -> list[Json]:
        choice = self.whole_choice(delta)
        has_news = choice["text"] or delta.finish or delta.logprobs or self.body.return_token_ids
        return [choice] if has_news else []

    def _offsets(self, tokens: list[int], text: str) -> Sequence[int]:
        # Special tokens that the tokenizer added are not in the text.
        skip_special = self.model.tokenizer.decode(tokens, False) != text
        detokenizer = Detokenizer(self.model.tokenizer, skip_special)
        lengths = (len(detokenizer.add(token)) for token in tokens[:-1])
        return array("Q", accumulate(lengths, initial=0))

    def _logprobs(self, number: int, delta: Delta, echo: bool) -> Json:
        """The columns of the prompt's tokens, if they are echoed, and then of the delta's."""
        prompt, name = self.prompts[number], self.name_of
        echoed = len(prompt.tokens) if echo else 0

        def token(at: int) -> int:
            return prompt.tokens[at] if at < echoed else delta.tokens[at - echoed]

        def scores(at: int) -> pb.Logprobs | None:
            if at >= echoed:
                return delta.logprobs[at - echoed]
            return prompt.logprobs[at - 1] if at else None  # the first token has none

        def offset(at: int) -> int:
            if at < echoed:
                return self._echo_offsets[number][at]
            return len(self._texts[number]) + delta.offsets[at - echoed]

        def chosen(at: int) -> float | None:
            return None if (score := scores(at)) is None else finite(score.chosen)

        def top(at: int) -> dict[str, float] | None:
            """The alternatives and the chosen token. Of two with one name, the likelier stays."""
            if (score := scores(at)) is None:
                return None
            listed: dict[str, float] = {}
            for other, logprob in [*alternatives(score), (token(at), finite(score.chosen))]:
                listed.setdefault(name(other), logprob)
            return listed

        count = echoed + len(delta.tokens)
        return {
            "tokens": json_array(lambda at: name(token(at)), count),
            "token_logprobs": json_array(chosen, count),
            "top_logprobs": json_array(top, count),
            "text_offset": json_array(offset, count),
        }


def _read_prompts(
    model: Model, body: CompletionBody, limit: int
) -> list[tuple[list[int], str | None]]:
    """Each prompt's ids, with its text if it came as text."""
    several = isinstance(body.prompt, list) and body.prompt and not _is_ids(body.prompt)
    given = body.prompt if several else [body.prompt]
    if len(given) * body.n > MAX_PROMPTS:
        raise over_limit("prompt", MAX_PROMPTS, "prompts times n")
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in given):
        raise invalid("prompt", "expected a string, a list of token ids, or a list of either")
    check_text(sum(len(prompt) for prompt in given if isinstance(prompt, str)), "prompt")
    prompts, total, most = [], 0, max(MAX_REQUEST_TOKENS, limit)
    for prompt in given:
        text = prompt if isinstance(prompt, str) else None
        tokens = (
            prompt if text is None else encode_prompt(model, text, body.add_special_tokens, limit)
        )
        prompts.append((tokens, text))
        if len(tokens) > limit:
            break  # `token_budget` refuses it, naming its length
        # Each choice has its own echo.
        if (total := total + len(tokens) * (body.n if body.echo else 1)) > most:
            raise over_limit("prompt", most, "tokens in all")
    return prompts


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
