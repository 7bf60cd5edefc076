"""Times single decode steps on the engine, over batch sizes and context lengths."""

import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from warmturn.common.settings import CommonSettings, EngineSettings
from warmturn.engine.cache_groups import SEQUENCE_BLOCKS
from warmturn.engine.step import Chunk, SamplingMetadata, SchedulerOutput
from warmturn.wire import worker_pb2 as pb
from warmturn.wire.pages import PAGE_TOKENS, pages_for
from warmturn.worker.startup.loading import load_engine

from .parts import CONTEXT
from .results import Origin, Sweep
from .streams import SAMPLING

LIMIT = 1.3
_LARGEST_BATCH, _LONGEST = 64, 8192
_SUSPECT = 1.15
_RETRIES = 6


def excesses(times: Mapping[int, float]) -> dict[int, float]:
    """Returns each interior point's time over the time interpolated from its two neighbours."""
    xs = sorted(times)
    return {
        x: times[x] / (times[a] + (times[b] - times[a]) * (x - a) / (b - a))
        for a, x, b in zip(xs, xs[1:], xs[2:], strict=False)
    }


def least_times(xs: Sequence[int], step: Callable[[int], float], passes: int) -> dict[int, float]:
    """Returns each point's least time. Noise comes in spells, so each pass has a random order."""
    times = dict.fromkeys(xs, float("inf"))
    for number in range(passes + _RETRIES):
        suspects = {x for x, by in excesses(times).items() if by > _SUSPECT}
        for index, x in random.sample([*enumerate(xs)], len(xs)):
            if number < passes or suspects.intersection(xs[max(index - 1, 0) : index + 2]):
                times[x] = min(times[x], step(x))
    return times


def sweep(origin: Origin, settings: EngineSettings, passes: int) -> Iterator[Sweep]:
    pool_tokens = (_LARGEST_BATCH + 1) * CONTEXT
    engine = load_engine(CommonSettings(origin.model), replace(settings, kv_tokens=pool_tokens))
    runner, sampling = engine.runner, pb.Sampling(**SAMPLING, repetition_penalty=1)
    # Unwritten pages would all be the system's one page of zeros, which stays in cache.
    runner.cache[:] = torch.randn(runner.cache.shape[1:]).to(runner.cache)
    if runner.state_pages:
        runner.cache[pool_tokens // PAGE_TOKENS :] = 0

    def step(batch: int, context: int) -> float:
        stride = pool_tokens // PAGE_TOKENS  # from one cache group's pages to the next's
        chunks, own = [], stride // batch
        for index in range(batch):
            tokens = [random.randrange(engine.vocab_size)]
            pages = [*range(index * own, index * own + pages_for(context))]
            blocks = (range(page + stride, len(runner.cache), stride) for page in pages)
            windows = dict(enumerate(filter(None, blocks)))
            if width := runner.state_pages:  # the streams take turns with the few spare blocks
                first = stride + index % SEQUENCE_BLOCKS * width
                windows = {len(pages) - 1: range(first, first + width)}
            metadata = SamplingMetadata(sampling, index, tokens, [])
            chunks.append(Chunk(context - 1, tokens, pages, metadata, blocks=windows))
        start = time.perf_counter()
        runner.execute(SchedulerOutput(chunks=chunks))
        return 1000 * (time.perf_counter() - start)

    def measure(work: str, axis: str, xs: Sequence[int], at: Callable[[int], float]) -> Sweep:
        print(f"Sweep: {work}", file=sys.stderr)
        # The first step of a batch size also records it.
        times = least_times(xs, at, max(passes, 2))
        rounded = {x: round(value, 3) for x, value in times.items()}
        return Sweep(origin=origin, work=work, axis=axis, milliseconds=rounded)

    sizes = range(1, _LARGEST_BATCH + 2)  # one more, so that the last has two neighbours
    yield measure(f"context {CONTEXT}", "streams", sizes, lambda batch: step(batch, CONTEXT))
    # A threshold is likeliest just after a power of two.
    edges = [2**power + extra for power in range(4, 13) for extra in (0, 1)]
    longest = min(_LONGEST, engine.max_model_len)
    contexts = sorted(x for x in {*edges, *range(256, _LONGEST + 1, 256)} if x <= longest)
    yield measure("1 stream", "context", contexts, lambda context: step(1, context))
    yield measure("4 streams", "context", contexts, lambda context: step(4, context))
