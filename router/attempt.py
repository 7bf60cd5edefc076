"""One prompt's time on one decode worker."""

import asyncio
import contextlib
from collections.abc import Callable

from ..wire import worker_pb2 as pb
from .placement import Placement
from .session import DRAINING

# The codes of failures that the router makes itself, to place a prompt again.
PAUSED, PREFILL_STUCK = "paused", "prefill_stuck"
_CONFIRM_SECONDS = 1.0


class Attempt:
    """It delivers the worker's outputs. A failure is the last of them."""

    def __init__(
        self, placement: Placement, start: pb.Start, deliver: Callable[["Attempt", pb.Output], None]
    ) -> None:
        self.placement = placement
        self._start, self._deliver = start, deliver
        self._session = placement.route.decode.session()
        self.worker_id = self._session.worker_id
        self.ended = self._answered = False
        self._unconfirmed = 0  # closes
        self._confirmed = asyncio.Event()
        self._session.start(start, self._receive)
        if placement.route.prefill:
            placement.route.prefill.on_stuck.add(self._on_prefill_stuck)

    def close_choice(self, close: pb.Close) -> None:
        close.request = self._start.request
        self._session.close_choice(close)
        self._unconfirmed += 1
        self._confirmed.clear()

    async def confirmed(self) -> None:
        """Wait until the worker has the closed choices' records, where any router finds them."""
        if self._unconfirmed and not self.ended:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CONFIRM_SECONDS):
                    await self._confirmed.wait()

    def interrupt(self, code: str) -> None:
        if not self.ended:
            self.end(finished=False)
            self._deliver(self, pb.Output(failure=pb.Failure(status=503, code=code)))

    def end(self, finished: bool) -> None:
        if not self.ended:
            self.ended = True
            self._confirmed.set()
            self._leave_prefill()
            self._session.close(self._start.request, finished)
            self.placement.release()

    def _receive(self, output: pb.Output) -> None:
        if output.closed:
            self._unconfirmed -= 1
            if not self._unconfirmed:
                self._confirmed.set()
            return
        if output.HasField("failure"):
            self.end(finished=False)
            if output.failure.code == DRAINING and not self._session.ended:
                self.placement.route.decode.refused(self.worker_id)
        elif not self._answered:
            self._answered = True
            self._leave_prefill()
            self.placement.prompt_computed(output.pull_failed)
        self._deliver(self, output)

    def _on_prefill_stuck(self) -> None:
        """The decode worker notices a prefill worker that dies, but this one still answers."""
        self.interrupt(PREFILL_STUCK)

    def _leave_prefill(self) -> None:
        if self.placement.route.prefill:
            self.placement.route.prefill.on_stuck.discard(self._on_prefill_stuck)
