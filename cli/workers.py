"""`warmturn prefill` and `warmturn decode`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..wire.group_settings import GroupSettings, OverlapSettings, RankSettings
from ..wire.liveness import LivenessSettings
from ..wire.security import SecuritySettings
from ..wire.settings import CommonSettings, DecodeSettings, EngineSettings
from ..worker import gpus
from . import process
from .portions import take_gpus
from .ranks import find_seat, supervise_ranks

if TYPE_CHECKING:
    from ..wire.rpc import Handlers
    from ..worker.worker import Worker


def run(
    common: CommonSettings,
    engine: EngineSettings,
    security: SecuritySettings,
    liveness: LivenessSettings,
    group: GroupSettings,
    rank: RankSettings,
    decode: tuple[DecodeSettings, OverlapSettings] | None = None,
) -> None:
    """Be the worker or one of its ranks, or else supervise its ranks, which needs no torch."""
    role = "decode" if decode else "prefill"
    seat = find_seat(common, group, rank)
    process.set_up(f"{role}/{seat.rank}" if seat else role, common.log_level, common.log_format)
    process.secure(security, common.host)
    if group.ep > 1 and seat is None:
        supervise_ranks(role, common, engine, group, liveness, [security, *(decode or ())])
        return
    engine = gpus.settle_device(engine)
    take_gpus(engine, *((seat.place, seat.neighbours) if seat else (0, 1)))
    if seat and not seat.leads_host:
        common, liveness = replace(common, port=0), replace(liveness, probe_port=None)
    from ..worker.server import run_worker

    reports = (process.report_listening, process.report_stalled)
    process.run(run_worker(role, _service(decode), common, engine, liveness, seat, *reports))


def _service(
    decode: tuple[DecodeSettings, OverlapSettings] | None,
) -> "Callable[[Worker], Handlers]":
    if decode is None:
        from ..prefill import service as prefill_service

        return prefill_service.handlers
    from ..decode import overlap, service

    def handlers(worker: "Worker") -> "Handlers":
        overlap.install(decode[1].overlap, worker)
        return service.handlers(decode[0], worker)

    return handlers
