"""The checkpoint's tokenizer.json, run by the `tokenizers` library exactly as it is written."""

import asyncio
import json
import re
from collections.abc import Sequence

import tokenizers

from ...wire.checkpoint import Checkpoint
from ...wire.errors import StartupError

# Longer texts are tokenized off the event loop, so that streams keep flowing.
_INLINE_CHARACTERS = 4096
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        # Some checkpoints were saved with their training settings.
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        added = inner.get_added_tokens_decoder()
        self._added = {id_: token.content for id_, token in added.items()}
        self.added: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.special: frozenset[int] = frozenset(i for i, token in added.items() if token.special)
        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer":
        path = checkpoint.folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(f"{checkpoint.name} has no tokenizer.json")
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except Exception as error:  # the library raises nothing more specific
            raise StartupError(f"cannot read {path}: {error}") from error

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return (await self.encode_each([text], add_special_tokens))[0]

    async def encode_each(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if sum(map(len, texts)) <= _INLINE_CHARACTERS:
            return self.encode_now(texts, add_special_tokens)
        return await asyncio.to_thread(self.encode_now, texts, add_special_tokens)

    def encode_now(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # Of the ways to encode, this one releases the GIL and skips the offsets.
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [list(encoding.ids) for encoding in encodings]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=skip_special_tokens))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def piece(self, token: int) -> str:
        """The vocabulary's own spelling. Models pad their vocabulary with ids that have none."""
        return self._inner.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """What the token adds to a text, which need not be whole characters."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece = self.piece(token)
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
