"""Multi-step decoding: short steps run back to back, and are scheduled and sent only once."""

import time
from collections.abc import Callable
from functools import partial

from .runner import ModelRunner
from .step import MULTI_STEP_SECONDS, Chunk, ChunkOutput, ModelRunnerOutput, SchedulerOutput


def run_multi_step(
    runner: ModelRunner, scheduled: SchedulerOutput, interrupted: Callable[[], bool]
) -> tuple[ModelRunnerOutput, int]:
    """Returns the joined outputs, and how many steps ran. It stops once any request has ended."""
    started = time.monotonic()
    outputs, steps = runner.advance(scheduled), 1
    while steps < scheduled.steps and not interrupted():
        # The machine may be slower than the cost model predicted.
        if (time.monotonic() - started) * (steps + 0.5) / steps > MULTI_STEP_SECONDS:
            break
        chunks = list(filter(None, map(partial(_next_chunk, steps), scheduled.chunks, outputs)))
        if len(chunks) < len(outputs):
            break
        for output, new in zip(outputs, runner.advance(SchedulerOutput([], chunks)), strict=True):
            output.tokens += new.tokens
            output.logprobs += new.logprobs
            output.error = new.error
        steps += 1
    return outputs, steps


def _next_chunk(steps: int, first: Chunk, output: ChunkOutput) -> Chunk | None:
    """None if the request has ended, or has fewer tokens than `steps` because a mask was late."""
    metadata, tokens = first.sampling_metadata, output.tokens
    if output.error or metadata is None or len(tokens) < steps:
        return None
    if tokens[-1] in metadata.sampling.stop_token_ids:
        return None
    start, after = first.start + len(tokens), metadata.after(tokens)
    return Chunk(start, tokens[-1:], first.pages, after, blocks=first.blocks)
