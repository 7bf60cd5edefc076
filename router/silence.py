"""Tells a peer's silence from this process's own absence."""

import asyncio

_TICK_SECONDS = 0.25


class Silence:
    """Time counts in ticks of the event loop. A router that was paused or busy has missed ticks,
    and reads what its peers sent meanwhile before the next ones.
    """

    def __init__(self, seconds: float) -> None:
        self._limit = seconds / _TICK_SECONDS
        self._ticks = 0

    def heard(self) -> None:
        self._ticks = 0

    async def lasted(self) -> None:
        while self._ticks < self._limit:
            await asyncio.sleep(_TICK_SECONDS)
            self._ticks += 1
