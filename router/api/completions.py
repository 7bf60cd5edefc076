"""/v1/completions."""

from itertools import accumulate

from ...wire import worker_pb2 as pb
from ..choice import Choice, Delta
from ..generation import Prompt
from ..model import Model
from ..text.detokenizer import Detokenizer
from .choices_job import ChoicesJob, alternatives, finite, token_name
from .job import Json
from .prompts import check_prompt, decode_prompt
from .sampling import read_sampling, stop_strings, token_budget
from .schemas import CompletionBody, invalid, unsupported
from .tools import read_format

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route only
_LIGHT_ECHO_TOKENS = 256


class CompletionJob(ChoicesJob):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(
        self,
        model: Model,
        body: CompletionBody,
        prompts: list[tuple[list[int], str | None]],
        limit: int,
    ) -> None:
        super().__init__(model, body, [])
        if read_format(body.response_format, "response_format", nested=True):
            raise unsupported("response_format", "structured output on this route; use chat")
        if body.suffix:
            raise unsupported("suffix", "fill-in-the-middle")
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "a best_of other than n")
        if body.max_tokens == 0 and not body.echo:
            raise invalid("max_tokens", "it must be at least 1, unless 'echo' is true")
        sampling = read_sampling(model, body)
        if body.logprobs is not None:
            sampling.logprobs, sampling.prompt_logprobs = body.logprobs, body.echo
        self._texts: list[str] = []
        self._echo_offsets: list[list[int]] = []
        self._echoed: set[int] = set()
        needs_text = body.echo or body.logprobs is not None
        for tokens, text in prompts:
            sampling.max_tokens = token_budget(
                len(tokens),
                asked=body.max_tokens,
                default=_DEFAULT_MAX_TOKENS,
                min_tokens=body.min_tokens,
                limit=limit,
                param="prompt",
            )
            self._add_prompt(tokens, sampling)
            if text is None:
                text = decode_prompt(model, tokens, "prompt") if needs_text else ""
            self._texts.append(text)
            if sampling.prompt_logprobs:
                self._echo_offsets.append(self._offsets(tokens, text))
        echoed = sum(len(tokens) for tokens, _ in prompts) * body.n
        self.is_heavy = body.echo and echoed > _LIGHT_ECHO_TOKENS

    def whole_choice(self, delta: Delta) -> Json:
        number = delta.index // self.body.n
        prompt, prompt_text = self.prompts[number], self._texts[number]
        echo = self.body.echo and delta.index not in self._echoed
        self._echoed.add(delta.index)
        logprobs = None
        if self.body.logprobs is not None:
            tokens = delta.tokens
            scores: list[pb.Logprobs | None] = list(delta.logprobs)
            offsets = [len(prompt_text) + offset for offset in delta.offsets]
            if echo:
                # Nothing predicts the first token.
                tokens, scores = prompt.tokens + tokens, [None, *prompt.logprobs, *scores]
                offsets = self._echo_offsets[number] + offsets
            logprobs = self._logprobs(tokens, scores, offsets)
        return self.choice(delta, logprobs, text=(prompt_text if echo else "") + delta.text)

    def plain_text(self, delta: Delta) -> str:
        return delta.text if delta.index in self._echoed else ""

    def streamed_choices(self, delta: Delta) -> list[Json]:
        choice = self.whole_choice(delta)
        has_news = choice["text"] or delta.finish or delta.logprobs or self.body.return_token_ids
        return [choice] if has_news else []

    def _add_prompt(self, tokens: list[int], sampling: pb.Sampling) -> None:
        body = self.body
        check_prompt(self.model, tokens, "prompt")
        choices = [
            Choice(
                len(self.prompts) * body.n + index,
                # The answer continues the prompt's text, so it keeps its leading space.
                Detokenizer(self.model.tokenizer, body.skip_special_tokens, after=tokens),
                stop_strings(body),
                body.min_tokens,
            )
            for index in range(body.n)
        ]
        start = pb.Start(
            prompt=tokens, sampling=sampling, choices=body.n, cache_salt=body.cache_salt
        )
        self.prompts.append(Prompt(tokens, start, choices, follows_a_reply=False))

    def _offsets(self, tokens: list[int], text: str) -> list[int]:
        # Special tokens that the tokenizer added are not in the text.
        skip_special = self.model.tokenizer.decode(tokens, False) != text
        detokenizer = Detokenizer(self.model.tokenizer, skip_special)
        return list(accumulate((len(detokenizer.add(token)) for token in tokens[:-1]), initial=0))

    def _logprobs(
        self, tokens: list[int], scores: list[pb.Logprobs | None], offsets: list[int]
    ) -> Json:
        def name(token: int) -> str:
            return token_name(self.model.tokenizer.bytes_of(token))

        def top(token: int, score: pb.Logprobs) -> dict[str, float]:
            """The chosen token is always listed. Of two with one name, the likelier stays."""
            listed: dict[str, float] = {}
            for other, logprob in [*alternatives(score), (token, finite(score.chosen))]:
                listed.setdefault(name(other), logprob)
            return listed

        pairs = list(zip(tokens, scores, strict=True))
        return {
            "tokens": [name(token) for token in tokens],
            "token_logprobs": [None if s is None else finite(s.chosen) for s in scores],
            "top_logprobs": [None if s is None else top(token, s) for token, s in pairs],
            "text_offset": offsets,
        }
