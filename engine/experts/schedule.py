"""Takes a batch through the layers, whole or as two halves that hide each other's communication.

    compute         attention a | attention b | experts a  | experts b | next attention a
    communication   combine b   | dispatch a  | dispatch b | combine a | combine b

A half's shared experts follow its routed ones, so they run while its combine is in flight. Half a
leads in every layer, which is why half b may hold the later tokens of the same sequence.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial

from ..kernels.interface import Batch, Program
from ..models.activations import Activations
from ..models.mixture import Experts
from ..runner import RECORDED_SHAPES, Runner
from .dispatch import Dispatch
from .lane import Collectives, Lane
from .timeline import Timeline


@dataclass(frozen=True)
class _Stage:
    layer: int
    attention: Program  # from the last experts to the gate of the next, with any dense layers
    experts: Experts | None
    shared: Program | None


class Schedule:
    def __init__(
        self, runner: Runner, lane: Lane, dispatches: tuple[Dispatch, Dispatch], timeline: Timeline
    ) -> None:
        self._runner, self._lane, self._timeline = runner, lane, timeline
        self._dispatches = dispatches
        self._stages = lru_cache(RECORDED_SHAPES)(partial(_record, runner))

    def run(self, rows: int, most_rows: int, kv_only: bool, split: bool) -> None:
        """Only `rows` differs between ranks. A half with none still serves the others'."""
        middle = (rows + 1) // 2
        parts = [("a", 0, middle), ("b", middle, rows)] if split else [("", 0, rows)]
        halves = deque(
            self._half(name, dispatch, most_rows, *self._stages(start, end, kv_only))
            for (name, start, end), dispatch in zip(parts, self._dispatches, strict=False)
        )
        while halves:
            if next(half := halves.popleft(), None):
                halves.append(half)

    def _half(
        self, half: str, dispatch: Dispatch, most_rows: int, x: Activations, stages: list[_Stage]
    ) -> Iterator[bool]:
        """Yields whenever it has started to communicate."""
        post, expect = self._lane.post, partial(dispatch.expect, x, most_rows)
        mixtures = [stage for stage in stages if stage.experts]
        if mixtures:
            post(expect)
        for stage in stages:
            computing = partial(self._timeline.span, "compute", layer=stage.layer, half=half)
            with computing("attention"):
                stage.attention()
                if stage.experts is None:
                    return
                post(partial(dispatch.dispatch, x))
            sending = self._watch(dispatch.going, "dispatch", stage.layer, half)
            yield True
            self._lane.wait(sending)
            with computing("experts"):
                tensors = dispatch.unpack(x)
                if stage is not mixtures[-1]:
                    post(expect)
                if len(tensors[0]):
                    self._runner.kernels.record(partial(stage.experts.routed, *tensors))()
                post(dispatch.combine)
            returning = self._watch(dispatch.returning, "combine", stage.layer, half)
            if stage.shared:
                with computing("shared experts"):
                    stage.shared()
            yield True
            self._lane.wait(returning)
            dispatch.add(x)

    def _watch(self, exchange: int, name: str, layer: int, half: str) -> Future[None]:
        timed = self._timeline.span("communication", name, layer, half)
        return self._lane.start(timed(partial(Collectives.finish, exchange=exchange)))


def _record(
    runner: Runner, start: int, end: int, kv_only: bool
) -> tuple[Activations, list[_Stage]]:
    model, (x, batch) = runner.model, runner.inputs(slice(start, end))
    has_shared = bool(model.spec.mixture and model.spec.mixture.shared_inner)

    def record(calls: Callable[[], None]) -> Program:
        return runner.kernels.record(calls) if end > start else lambda: None

    def up_to_gate(batch: Batch, layers: range, experts: Experts | None) -> None:
        model.advance(x, batch, layers, kv_only)
        if experts:
            experts.gate(x)

    return x, [
        _Stage(
            layers[-1],
            record(partial(up_to_gate, batch, layers, experts)),
            experts,
            record(partial(experts.shared, x)) if experts and has_shared else None,
        )
        for layers, experts in model.stretches(kv_only)
    ]
