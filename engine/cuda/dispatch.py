"""Expert parallelism on GPUs: token dispatch and combine over NCCL, and the schedule on them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist

from ..distributed.collectives import CommStream, GroupBroken, describe
from ..distributed.overlap import (
    GroupStep,
    MicroBatch,
    ReceivedTokens,
    Timer,
    interleave,
    record_stages,
    split_rows,
)
from ..distributed.timeline import StreamName, TimedSpan, Timeline
from ..kernels.interface import PADDING
from ..layers.activations import Activations
from .collectives import CudaCollectives
from .device import Device, Event, Stream
from .runner import CudaRunner

AllToAll = Callable[[torch.Tensor, torch.Tensor], None]


class CudaDispatcher:
    """The `Dispatcher` for NCCL, on buffers of a fixed capacity.

    Counting the tokens for each rank would make the host wait, and no CUDA graph could capture it.
    So each rank receives all rows of every other, and its kernels skip the experts that it has not
    loaded. The buffers last as long as the worker, so no stream is left with freed memory.
    """

    def __init__(self, device: Device, stream: Stream, x: Activations, rows: int) -> None:
        """`rows` is the capacity over all ranks, and `stream` is the communication stream."""

        def buffer(columns: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(rows, columns, dtype=dtype, device=device.torch_device)

        self._device, self._stream = device, stream
        self._fields = [buffer(own.shape[1], own.dtype) for own in _fields(x)]
        row_bytes = sum(field.shape[1] * field.itemsize for field in self._fields)
        row_bytes += -row_bytes % 16
        self._outgoing, self._incoming = (buffer(row_bytes, torch.uint8) for _ in range(2))
        self._sums, self._returned = (buffer(x.residual.shape[1], torch.float32) for _ in range(2))
        # Set for each step, by `begin` and the calls that follow it.
        self._all_to_all: AllToAll
        self._positions: torch.Tensor
        self._size = self._rows = 0  # the number of ranks, and their rows together
        self._sending: Callable[[], None]
        self._sent: Event

    def begin(self, all_to_all: AllToAll, size: int, positions: torch.Tensor) -> None:
        """Call it before each step, with the positions of this micro-batch's rows."""
        self._all_to_all, self._size, self._positions = all_to_all, size, positions

    def expect(self, x: Activations, max_rows: int) -> None:
        self._rows = self._size * max_rows

    def dispatch(self, x: Activations) -> None:
        outgoing, own = self._outgoing[: self._rows], len(x.normed)
        topk_ids, weights, normed = (
            part.unflatten(0, (self._size, -1)) for part in self._parts(outgoing)
        )
        padding = self._positions[:, None] == PADDING
        topk_ids[:, :own].copy_(x.topk_ids.masked_fill(padding, PADDING))
        topk_ids[:, own:].fill_(PADDING)
        weights[:, :own].copy_(x.topk_weights)
        normed[:, :own].copy_(x.normed)
        self._sending = partial(self._all_to_all, self._incoming[: self._rows], outgoing)

    def unpack(self, x: Activations) -> ReceivedTokens:
        parts = zip(self._fields, self._parts(self._incoming[: self._rows]), strict=True)
        topk_ids, weights, normed = (field[: self._rows].copy_(part) for field, part in parts)
        return self._sums[: self._rows].zero_(), normed, topk_ids, weights

    def combine(self) -> None:
        rows = self._rows
        self._sending = partial(self._all_to_all, self._returned[:rows], self._sums[:rows])

    def add(self, x: Activations) -> None:
        by_rank = self._returned[: self._rows].unflatten(0, (self._size, -1))
        x.expert_sums.add_(by_rank[:, : len(x.residual)].sum(0))

    def start(self, timer: Timer) -> None:
        packed = self._device.record_event()
        with self._device.on(self._stream):
            self._device.wait_event(packed)
            with timer():
                self._sending()
            self._sent = self._device.record_event()

    def wait(self) -> None:
        self._device.wait_event(self._sent)

    def _parts(self, message: torch.Tensor) -> list[torch.Tensor]:
        """Returns a view of each field in `message`. Wider types come first, to align them all."""
        parts, start = [], 0
        for field in self._fields:
            end = start + field.shape[1] * field.itemsize
            parts.append(message[:, start:end].view(field.dtype))
            start = end
        return parts


def _fields(x: Activations) -> tuple[torch.Tensor, ...]:
    return x.topk_ids, x.topk_weights, x.normed


class EventSpans:
    """Times one step's spans with CUDA events. In a graph, each replay records them anew."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spans: list[tuple[tuple[StreamName, str, int, str], Event, Event]] = []

    @contextmanager
    def span(
        self, stream: StreamName, name: str, layer: int = -1, micro_batch: str = ""
    ) -> Iterator[None]:
        """As `Timeline.span`, for the work that is queued on the current stream inside it."""
        start = self._device.record_event(timed=True)
        yield
        end = self._device.record_event(timed=True)
        self._spans.append(((stream, name, layer, micro_batch), start, end))

    def report(self, timeline: Timeline, ended: Event) -> None:
        """Add the spans to `timeline`. `ended` follows all of them, and has just been reached."""
        now, tracing = time.time(), timeline.spans is not None
        for label, start, end in self._spans:
            began = now - start.elapsed_time(ended) / 1000 if tracing else now
            timeline.add(TimedSpan(*label, began, start.elapsed_time(end) / 1000))


class DispatchBuffers:
    """A dispatcher for each micro-batch, with room for `size` ranks. They outlive epochs."""

    def __init__(self, runner: CudaRunner, size: int) -> None:
        self.runner, self._size = runner, size
        device, most = runner.device, runner.max_tokens
        # A high priority keeps NCCL's small kernels from queueing behind a large matmul.
        stream, (x, _) = device.stream(urgent=True), runner.inputs(slice(0, 0))
        with runner.queueing():
            self.dispatchers = [
                CudaDispatcher(device, stream, x, size * rows) for rows in (most, (most + 1) // 2)
            ]

    def warm_up(self) -> None:
        """Run the experts on the most tokens that a group can send, for the memory profile."""
        runner, dispatcher = self.runner, self.dispatchers[0]
        x, batch = runner.inputs(slice(0, runner.max_tokens))
        moe = next(each.moe for each in runner.model.segments(False) if each.moe)

        def loopback(out: torch.Tensor, rows: torch.Tensor) -> None:
            out.copy_(rows)

        with runner.queueing():
            dispatcher.begin(loopback, self._size, batch.positions)
            dispatcher.expect(x, runner.max_tokens)
            dispatcher.dispatch(x)
            dispatcher.start(nullcontext)
            dispatcher.wait()
            runner.kernels.record(partial(moe.routed, *dispatcher.unpack(x)))()
        runner.device.synchronize()


class CudaSchedule:
    """The `OverlapSchedule` for GPUs. It queues a step on two streams, or replays its graph."""

    def __init__(
        self, buffers: DispatchBuffers, comm: CommStream, size: int, timeline: Timeline
    ) -> None:
        """`comm` must connect with `CudaCollectives`."""
        self.seconds = 0.0
        self._runner, self._dispatchers = buffers.runner, buffers.dispatchers
        self._comm, self._size, self._timeline = comm, size, timeline
        self._device = buffers.runner.device

    def run(self, step: GroupStep, rows: int) -> Callable[[], None]:
        collectives, began = self._comm.collectives, self._device.record_event(timed=True)
        assert isinstance(collectives, CudaCollectives)
        try:
            spans = self._queue(collectives, step, rows)
        except Exception as error:
            # Calls that are already queued would wait for ever, and only an abort ends them.
            broken = self._comm.abandoned or isinstance(error, dist.DistError)
            self._comm.abandon(describe(error))
            if broken:
                raise GroupBroken(self._comm.problem) from error
            raise
        finally:
            if self._comm.abandoned:  # a graph may have been captured since `close` cleared them
                collectives.graphs.clear()
        ended = self._device.record_event(timed=True)
        confirming = self._comm.start(
            lambda _: collectives.confirm(ended, lambda: self._comm.abandoned)
        )

        def pending() -> None:
            self._comm.wait(confirming)
            self.seconds = began.elapsed_time(ended) / 1000
            spans.report(self._timeline, ended)

        return pending

    def run_local(self, rows: int, kv_only: bool) -> Callable[[], None]:
        spans = EventSpans(self._device)
        with spans.span("compute", "all layers"):
            self._runner.run_layers(rows, kv_only)
        ended = self._device.record_event(timed=True)

        def pending() -> None:
            ended.synchronize()
            spans.report(self._timeline, ended)

        return pending

    def _queue(self, collectives: CudaCollectives, step: GroupStep, rows: int) -> EventSpans:
        """NCCL needs all ranks to capture, replay or launch together, so only `step` decides."""
        runner, (max_rows, decode_only, kv_only, split) = self._runner, step
        bucket = runner.buckets.padded(max_rows)
        captured = decode_only and bucket is not None
        capacity = bucket or max_rows
        parts = split_rows(capacity if captured else rows, split)
        for _, part in parts:
            if part.stop > part.start:
                runner.plan_attention(part, captured)

        def calls() -> EventSpans:
            spans, micro_batches = EventSpans(self._device), []
            for (name, part), dispatcher in zip(parts, self._dispatchers, strict=False):
                positions = runner.inputs(part)[1].positions
                dispatcher.begin(collectives.all_to_all, self._size, positions)
                stages = record_stages(runner, part.start, part.stop, kv_only)
                micro_batches.append(MicroBatch(name, dispatcher, *stages))
            each = (capacity + 1) // 2 if split else capacity
            interleave(micro_batches, each, runner.kernels, spans.span)
            return spans

        return collectives.graphs.run((capacity, kv_only, split), calls) if captured else calls()
