"""Times streamed completions on any server that takes token ids and `ignore_eos`."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
import numpy as np
import orjson

from warmturn.bench.errors import BenchError
from warmturn.bench.reply import error_message

# All are given, since servers' defaults differ. Without top_k llama.cpp's sampler is slow, and
# greedy streams may repeat one token, and so share their experts.
SAMPLING = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0}
_SILENCE_SECONDS = 900
_TOKENS_BEFORE_PROMPT = 8


@dataclass
class Stream:
    sent: float = 0.0
    times: list[float] = field(default_factory=list)  # when each chunk of tokens arrived
    counts: list[int] = field(default_factory=list)
    generated: int = 0  # this and the next are from the server's usage
    cached: int = 0
    grew: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ttft(self) -> float:
        return self.times[0] - self.sent

    def tokens_by(self, moment: float) -> float:
        """Interpolated between chunks, so that it does not matter where in a step `moment` is."""
        # llama-server joins a token that ends inside a character to the next, and does not say so.
        totals = np.cumsum(self.counts) * self.generated / sum(self.counts)
        return float(np.interp(moment, self.times, totals))

    def hear(self, data: bytes, now: float) -> None:
        chunk = orjson.loads(data)
        if chunk.get("error"):
            raise BenchError(f"a stream failed: {error_message(data)}")
        for choice in chunk.get("choices") or ():
            only_ends = choice.get("finish_reason") and not choice.get("text") and self.times
            ids = choice.get("token_ids")
            if count := int(not only_ends) if ids is None else len(ids):
                self.times.append(now)
                self.counts.append(count)
                self.grew.set()
        if usage := chunk.get("usage"):
            self.generated = usage["completion_tokens"]
            self.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def steady_rate(streams: Sequence[Stream]) -> float | None:
    """Tokens a second while all were generating. None if that was under a third of their tokens."""
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams)
    tokens = sum(stream.tokens_by(end) - stream.tokens_by(start) for stream in streams)
    enough = tokens >= sum(stream.generated for stream in streams) / 3
    return tokens / (end - start) if enough else None


def longest_gap(times: Sequence[float], start: float, end: float) -> float:
    """Of the gaps that overlap this period."""
    return max(b - a for a, b in itertools.pairwise(times) if b > start and a < end)


def complete(url: str, prompts: Sequence[list[int]], tokens: int) -> list[Stream]:
    """All at once, each in a request of its own."""
    streams = [Stream() for _ in prompts]

    async def run() -> None:
        async with _session() as session:
            pairs = zip(prompts, streams, strict=True)
            await asyncio.gather(*(_read(session, url, p, tokens, stream) for p, stream in pairs))

    asyncio.run(run())
    return streams


def interrupt(url: str, short: list[int], long: list[int]) -> tuple[float, float]:
    """The longest gap in a stream while `long` is computed, and that prompt's TTFT."""
    running, arriving = Stream(), Stream()

    async def run() -> None:
        async with _session() as session:
            reading = asyncio.create_task(_read(session, url, short, len(long), running))

            async def next_chunk() -> None:
                running.grew.clear()
                grown = asyncio.create_task(running.grew.wait())
                await asyncio.wait((reading, grown), return_when=asyncio.FIRST_COMPLETED)
                if reading.done():
                    reading.result()
                    raise BenchError(f"{url} ended the running stream before the long prompt")

            try:
                for _ in range(_TOKENS_BEFORE_PROMPT):
                    await next_chunk()
                await _read(session, url, long, 1, arriving)
                await next_chunk()
            finally:
                reading.cancel()

    asyncio.run(run())
    return longest_gap(running.times, arriving.sent, arriving.times[0]), arriving.ttft


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS))


async def _read(
    session: aiohttp.ClientSession, url: str, prompt: list[int], tokens: int, stream: Stream
) -> None:
    body = SAMPLING | {
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    stream.sent = time.perf_counter()
    try:
        async with session.post(f"{url}/v1/completions", json=body) as response:
            if response.status != 200:
                message = error_message(await response.read())
                raise BenchError(f"{url} answers HTTP {response.status}: {message}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    stream.hear(data, time.perf_counter())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"no reply from {url}: {error}") from error
    if stream.generated != tokens:
        raise BenchError(f"{url} reports {stream.generated} tokens where {tokens} were asked for")
