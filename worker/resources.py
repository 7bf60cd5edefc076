"""What a worker has before it has a scheduler. A role builds its policies from this."""

import asyncio
import secrets

from ..engine.distributed.mesh import RankInfo
from ..engine.kv_cache.factory import new_kv_cache
from ..wire import worker_pb2 as pb
from ..wire.rpc import Connect
from .cost_fit import CostFit
from .tensor_parallel.group import TPGroup


class WorkerResources:
    def __init__(
        self,
        role: str,
        tp_group: TPGroup,
        rank_info: RankInfo | None,
        connect: Connect,
        loopback: bool,
        stall_seconds: float,
    ) -> None:
        """It times a few steps, for the cost model. `rank_info` is None without --ep."""
        # New at each start: NIXL refuses a restarted peer under its old name.
        self.id = f"{role}-{secrets.token_hex(4)}"
        self.role, self.tp_group, self.rank_info = role, tp_group, rank_info
        self.connect, self.loopback, self.stall_seconds = connect, loopback, stall_seconds
        self.engine = engine = tp_group.engine
        self.pins = pb.Pins()  # for the report; a decode worker keeps it up to date
        self.wakeup = asyncio.Event()  # set it, and the step loop schedules again
        groups, settings = engine.runner.model.spec.cache_groups, engine.settings
        self.kv_cache = new_kv_cache(
            groups,
            len(engine.pages),
            settings.step_tokens,
            settings.enable_prefix_caching,
            self.wakeup.set,
            engine.runner.state_pages,
        )
        token_bytes = engine.format.page_bytes // engine.format.page_tokens
        self.cost_fit = CostFit(engine.settings, token_bytes)
        self.cost_fit.costs.state_tokens = engine.runner.state_pages * engine.format.page_tokens
        self.cost_fit.calibrate(engine.runner.execute, engine.max_model_len, engine.vocab_size)
