"""Turns final states into tokens and logprobs on the CPU."""

import math
from collections.abc import Sequence

import torch

from . import sampler
from .kernels.interface import WEIGHED_BLOCK, Kernels, Program
from .models.decoder import Decoder
from .runner import NOT_FINITE, Wanted
from .step import Chunk, ConstraintError, Draw, Result

# Logits are large, so they are made this many rows at a time.
LOGIT_ROWS = 48


class CpuHead:
    def __init__(self, model: Decoder, kernels: Kernels) -> None:
        self._model, self._kernels = model, kernels
        vocabulary = model.spec.vocabulary
        self._logits = torch.empty(LOGIT_ROWS, vocabulary).numpy()
        self._totals = torch.empty(LOGIT_ROWS, -(-vocabulary // WEIGHED_BLOCK)).numpy()
        self._peaks = torch.empty(LOGIT_ROWS).numpy()
        self._temperatures = torch.empty(LOGIT_ROWS).numpy()

    def weigh(self, states: torch.Tensor) -> None:
        """The kernel calls for up to LOGIT_ROWS rows. They overwrite `states`."""
        buffers = (self._peaks, self._totals, self._logits, self._temperatures)
        peaks, totals, logits, temperatures = (torch.from_numpy(b)[: len(states)] for b in buffers)
        self._model.logits(logits, states)
        self._kernels.weigh(peaks, totals, logits, temperatures)

    def run(
        self, program: Program, wanted: Sequence[Wanted], chunks: list[Chunk], results: list[Result]
    ) -> None:
        """`program` must end with `weigh`, on the wanted rows."""
        temperatures = [
            sampler.plain_temperature(chunks[index].draw) if target is None else None
            for _, index, target in wanted
        ]
        self._temperatures[: len(wanted)] = [temperature or 0 for temperature in temperatures]
        program()
        for row, (_, index, target) in enumerate(wanted):
            chunk, result = chunks[index], results[index]
            if result.error or result.tokens != chunk.guesses[: len(result.tokens)]:
                continue  # it follows a wrong guess
            if not math.isfinite(self._peaks[row]):
                result.error = NOT_FINITE
            elif chunk.targets and target is not None:
                scores = sampler.score(self._logits[row], target, chunk.targets.alternatives)
                result.target_scores.append(scores)
            elif chunk.draw:
                try:
                    self._draw(row, chunk.draw.after(result.tokens), temperatures[row], result)
                except ConstraintError as error:
                    result.error = str(error)

    def _draw(self, row: int, draw: Draw, temperature: float | None, result: Result) -> None:
        logits = self._logits[row]
        if temperature is None:
            token = sampler.sample(logits, draw)
        elif temperature:
            token = sampler.sample_weighed(logits, self._peaks[row], self._totals[row], draw)
        else:
            token = int(logits.argmax())
        result.tokens.append(token)
        if draw.sampling.HasField("logprobs"):
            result.scores.append(sampler.score(logits, token, draw.sampling.logprobs))
