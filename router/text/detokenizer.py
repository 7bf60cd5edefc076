"""Turns a stream of tokens into text, such that the pieces joined equal one decode."""

from collections.abc import Collection, Sequence

from .tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """A token's text can depend on its neighbours: a character may span tokens, and a decoder may
    drop the first space. So each token is decoded after the last ones that gave text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        after: Sequence[int] = (),
        never_skip: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._whole_texts = tokenizer, tokenizer.whole_texts
        self._skipped = tokenizer.special if skip_special_tokens else frozenset()
        self._never_skip = never_skip
        self._window = list(after[-_CONTEXT_TOKENS:])
        # Context that starts inside a character would garble the byte tokens that follow it.
        while self._decode().startswith(_INCOMPLETE):
            del self._window[0]
        if self._decode().endswith(_INCOMPLETE):
            self._window = []
        self._context = len(self._window)  # tokens
        self._given = len(self._decode())  # characters

    def add(self, token: int) -> str:
        is_settled = len(self._window) == self._context
        if is_settled and token not in self._skipped and (new := self._whole_texts[token]):
            return new
        self._window.append(token)
        text = self._decode()
        complete = text.rstrip(_INCOMPLETE)
        new = complete[self._given :]
        self._given += len(new)
        if new and len(complete) == len(text):
            del self._window[: self._context]
            self._context, self._given = len(self._window), len(self._decode())
        return new

    def flush(self) -> str:
        """The marks for bytes that never became a character."""
        return self._decode()[self._given :]

    def respell(self, tokens: Sequence[int], text: str) -> list[int] | None:
        """Tokens for `text`, which ends within the last of `tokens`. They keep all that fit."""
        kept = list(tokens)
        while not text.startswith(spelled := self._text_of(kept)):
            kept.pop()
        kept += self._tokenizer.encode(text[len(spelled) :])
        # Some tokenizers put a space before any text.
        return kept if self._text_of(kept) == text else None

    def _decode(self) -> str:
        return self._text_of(self._window)

    def _text_of(self, tokens: Sequence[int]) -> str:
        shown = [t for t in tokens if t not in self._skipped or t in self._never_skip]
        return self._tokenizer.decode(shown, skip_special_tokens=False)
