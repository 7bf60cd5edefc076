"""The model runner for CPUs."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch

from ...wire.pages import pages_for
from ..kernels.interface import Batch, Kernels, Program
from ..layers.activations import Activations
from ..layers.decoder import Decoder
from ..memory import lazy_zeros
from ..runner import LayerSchedule, ModelRunner, logits_rows
from ..spec import ExpertShard
from ..step import ChunkOutput, ModelRunnerOutput, SchedulerOutput
from .head import LOGIT_ROWS, CpuHead
from .inputs import CpuInputs

# If at least this many rows need no logits, the last layer is finished only for the other rows.
_WORTH_SKIPPING = 16
# How many programs are cached. Each takes about 5 ms to record and 50 KB to keep, and steps that
# mix prefill and decode come in every size.
_PROGRAMS = 512


class CpuRunner(ModelRunner):
    """Runs each step to its end, by replaying programs of kernel calls on fixed buffers.

    A program is recorded once for each batch size, much as a CUDA graph is, and runs without the
    GIL. A step copies pages, fills the inputs, and then takes one of two paths:
    1. If every row needs logits, as in decode, one program runs the layers, the head and sampling.
    2. Otherwise the layers run first, and the rows that need logits are moved to the front and go
       through the head, LOGIT_ROWS at a time. If they are few, the first pass stops at storing the
       last KV, and only they go through the rest of the model.

    Invariants:
    - Programs hold bare addresses, so no buffer is reallocated, and loading experts drops them all.
    - Both paths give a token the same logits, bit for bit.
    """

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
        spare = range(pages - self.state_pages, pages)
        self._inputs = CpuInputs(spec, max_tokens, max_sequences * pages_for(max_length), spare)
        self._activations = Activations.allocate(spec, max_tokens)
        self._head = CpuHead(model, kernels)
        self._program = lru_cache(_PROGRAMS)(self._record)

    def load_experts(self, shards: Sequence[ExpertShard]) -> None:
        self._program.cache_clear()
        super().load_experts(shards)

    def inputs(self, rows: slice) -> tuple[Activations, Batch]:
        return self._activations[rows], self._inputs.batch(rows, self.cache)

    def run_layers(self, rows: int, kv_only: bool) -> None:
        if rows:
            self._program(self._forward, rows, kv_only)()

    def _execute(self, scheduled: SchedulerOutput, schedule: LayerSchedule) -> ModelRunnerOutput:
        for source, target in scheduled.copies:
            self.cache[target] = self.cache[source]
        chunks, local = scheduled.chunks, schedule == self.run_layers
        outputs, rows = (
            [ChunkOutput() for _ in chunks],
            self._inputs.fill(chunks, may_be_cut=not local),
        )
        # Of a worker's tensor-parallel ranks, only the first has the LM head.
        wanted = list(logits_rows(chunks)) if self.model.tp.is_first else []
        kept = [each.row for each in wanted]
        if local and 0 < rows <= LOGIT_ROWS and kept == list(range(rows)):
            self._head.run(self._program(self._decode, rows), wanted, chunks, outputs)
            return outputs
        # Other ranks do not know which rows are wanted, and the rows of prompt logprobs may leave
        # gaps in a sequence, which attention does not allow.
        skips = local and self.model.tp.partition.count == 1
        skips &= not any(chunk.prompt_logprobs for chunk in chunks)
        skips &= 0 < len(kept) <= rows - _WORTH_SKIPPING
        schedule(rows, scheduled.kv_only or skips)
        residual = self._activations.residual.numpy()
        residual[: len(kept)] = residual[kept]
        if skips:
            self._inputs.keep(kept)
            self._program(self._last_layers, len(kept))()
        for start in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[start : start + LOGIT_ROWS]
            self._head.run(self._program(self._sample, start, len(part)), part, chunks, outputs)
        return outputs

    def _record(self, calls: Callable[..., None], *shape: int) -> Program:
        return self.kernels.record(partial(calls, *shape))

    def _forward(self, rows: int, kv_only: bool) -> None:
        self.model.forward(*self.inputs(slice(rows)), kv_only)

    def _last_layers(self, rows: int) -> None:
        self.model.forward(*self.inputs(slice(rows)), kv_only=False, resume=True)

    def _sample(self, start: int, rows: int) -> None:
        self._head.forward(self._activations.residual[start : start + rows])

    def _decode(self, rows: int) -> None:
        """The layers and the head in one program, so that the kernels' threads are woken once."""
        self._forward(rows, kv_only=False)
        self._sample(0, rows)
