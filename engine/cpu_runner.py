"""Executes a plan on the CPU: fills the input buffers, runs the model, and samples."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from ..wire.pages import pages_for
from . import sampler
from .kernels.interface import Batch, Kernels, Program
from .memory import lazy_zeros
from .models.activations import Activations
from .models.decoder import Decoder
from .models.mixture import Share
from .runner import NOT_FINITE, RECORDED_SHAPES, LayerSchedule, Runner, flatten, wanted_rows
from .step import Chunk, ConstraintError, Plan, Result

# Logits are large, so they are made this many rows at a time.
_LOGIT_ROWS = 48


class CpuRunner(Runner):
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        *,
        pages: int,
        kv_dtype: torch.dtype,
        max_tokens: int,
        max_sequences: int,
        max_length: int,
    ) -> None:
        super().__init__(model, kernels)
        spec = model.spec
        self.cache = lazy_zeros((pages, *kernels.page_shape(spec)), kv_dtype)
        self._rows = torch.zeros(3, max_tokens, dtype=torch.int32)  # ids, positions, tables
        self._pages = lazy_zeros((max_sequences * pages_for(max_length),), torch.int32)
        self._rotation = torch.empty(max_tokens, spec.head_dim)
        self._frequencies = np.array(spec.rope.frequencies, np.float32)
        self._activations = Activations.allocate(spec, max_tokens)
        self._states = torch.empty(_LOGIT_ROWS, spec.width)
        self._logits = torch.empty(_LOGIT_ROWS, spec.vocabulary)
        self._forward = lru_cache(RECORDED_SHAPES)(self._record_forward)
        self._head = lru_cache(_LOGIT_ROWS)(self._record_head)

    def hold_experts(self, shares: Sequence[Share]) -> None:
        self._forward.cache_clear()
        super().hold_experts(shares)

    def inputs(self, rows: slice) -> tuple[Activations, Batch]:
        ids, positions, tables = self._rows[:, rows]
        batch = Batch(ids, positions, tables, self._pages, self._rotation[rows], self.cache)
        return self._activations[rows], batch

    def run_alone(self, rows: int, kv_only: bool) -> None:
        if rows:
            self._forward(rows, kv_only)()

    def _execute(self, plan: Plan, schedule: LayerSchedule) -> list[Result]:
        for source, target in plan.copies:
            self.cache[target] = self.cache[source]
        results = [Result() for _ in plan.chunks]
        schedule(self._fill_inputs(plan.chunks), plan.kv_only)
        if not self.model.shard.leads:  # it has no head
            return results
        wanted = list(wanted_rows(plan.chunks))
        all_logits = self._logits_of([row for row, _, _ in wanted])
        for (_, index, token), logits in zip(wanted, all_logits, strict=True):
            try:
                _use_logits(logits, plan.chunks[index], token, results[index])
            except ConstraintError as error:
                results[index].error = str(error)
        return results

    def _fill_inputs(self, chunks: list[Chunk]) -> int:
        ids, positions, tables, pages = flatten(chunks)
        rows = len(ids)
        # Each step flushes the processor's caches, and from cold a torch call costs several of
        # numpy's.
        self._rows.numpy()[:, :rows] = (ids, positions, tables)
        self._pages.numpy()[: len(pages)] = pages
        angles = np.multiply.outer(np.array(positions, np.float32), self._frequencies)
        rotation = np.concatenate((np.cos(angles), np.sin(angles)), axis=1)
        self._rotation.numpy()[:rows] = rotation * self.model.spec.rope.magnitude
        return rows

    def _logits_of(self, rows: list[int]) -> Iterator[sampler.Floats]:
        """Each row's logits, valid until the next are asked for."""
        for start in range(0, len(rows), _LOGIT_ROWS):
            part = rows[start : start + _LOGIT_ROWS]
            self._states.numpy()[: len(part)] = self._activations.residual.numpy()[part]
            self._head(len(part))()
            yield from self._logits.numpy()[: len(part)]

    def _record_forward(self, rows: int, kv_only: bool) -> Program:
        activations, batch = self.inputs(slice(rows))
        return self.kernels.record(lambda: self.model.forward(activations, batch, kv_only))

    def _record_head(self, rows: int) -> Program:
        logits, states = self._logits[:rows], self._states[:rows]
        return self.kernels.record(lambda: self.model.logits(logits, states))


def _use_logits(logits: sampler.Floats, chunk: Chunk, target: int | None, result: Result) -> None:
    if not math.isfinite(logits.max()):
        result.error = NOT_FINITE
    elif chunk.targets and target is not None:
        result.target_scores.append(sampler.score(logits, target, chunk.targets.alternatives))
    elif chunk.draw:
        token = sampler.sample(logits, chunk.draw)
        result.tokens.append(token)
        if chunk.draw.sampling.HasField("logprobs"):
            result.scores.append(sampler.score(logits, token, chunk.draw.sampling.logprobs))
