"""The pools of workers, as the router sees them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..wire.pages import format_difference
from ..wire.settings import PoolAddresses
from .link import Link

_STARTUP_SECONDS = 5.0
_STATUS_SECONDS = 1.0
_COUNTERS = (
    "running",
    "waiting",
    "tokens_computed",
    "tokens_pulled",
    "pulls_failed",
    "preemptions",
    "overlapped_steps",
)
_PIN_FIGURES = ("made", "hit", "expired", "revoked", "pressure")


class Cluster:
    def __init__(self, addresses: PoolAddresses, config_digest: str) -> None:
        def links(role: str, given: list[str]) -> list[Link]:
            return [Link(role, address, config_digest) for address in dict.fromkeys(given)]

        self.prefill = links("prefill", addresses.prefill_at)
        self.decode = links("decode", addresses.decode_at)
        self.links = self.prefill + self.decode

    @property
    def ready(self) -> bool:
        return any(link.ready for link in self.decode)

    def ready_decoders(self) -> list[Link]:
        if not self.ready:
            problems = "; ".join(f"{link.address}: {link.problem}" for link in self.decode[:3])
            message = f"no decode worker is ready ({problems})"
            raise RequestError(message, status=503, code="no_decode_worker")
        return [link for link in self.decode if link.ready]

    def longest_sequence(self) -> int:
        return max(link.report.max_model_len for link in self.ready_decoders())

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Keep the links up to date. Workers that are already up are known on entry."""
        await self._refresh(self.links, _STARTUP_SECONDS)
        watchers = [asyncio.create_task(link.watch()) for link in self.links]
        try:
            yield
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*(link.close() for link in self.links))

    def fail_requests(self, problem: str) -> None:
        for link in self.decode:
            link.fail_requests(problem)

    async def status(self) -> list[dict[str, Any]]:
        await self._refresh([link for link in self.links if link.ready], _STATUS_SECONDS)
        return [self._status_of(link) for link in self.links]

    @staticmethod
    async def _refresh(links: list[Link], seconds: float) -> None:
        """A slow worker keeps its last report; `watch` decides when it is lost."""
        refreshes = (link.refresh(seconds) for link in links)
        await asyncio.gather(*refreshes, return_exceptions=True)

    def _status_of(self, link: Link) -> dict[str, Any]:
        report, state, problem = link.report, link.state, link.problem
        if link.ready and link.role == "prefill" and self.ready:
            others = (other.report.format for other in self.ready_decoders())
            differences = [format_difference(report.format, other) for other in others]
            if all(differences):
                state, problem = "incompatible", str(differences[0])
        return {
            "id": report.id or None,
            "role": link.role,
            "address": link.address,
            "state": state,
            "problem": problem or None,
            "pid": report.pid or None,
            "backend": report.backend or None,
            "max_model_len": report.max_model_len,
            "kv": {name: getattr(report.kv, name) for name in pb.KvUsage.DESCRIPTOR.fields_by_name},
            **{name: getattr(report, name) for name in _COUNTERS},
            "pins": {
                **{name: getattr(report.pins, name) for name in _PIN_FIGURES},
                "seconds_by_tool": dict(report.pins.seconds_by_tool),
            },
        }
