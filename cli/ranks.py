"""Starts the ranks of an expert-parallel worker, or finds out which of them this process is."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..common.addresses import (
    WILDCARDS,
    check_address,
    is_loopback,
    join_address,
    listen,
    reserve_port,
)
from ..common.checkpoint import Checkpoint
from ..common.errors import StartupError
from ..common.settings import (
    CommonSettings,
    EngineSettings,
    GroupSettings,
    LivenessSettings,
    RankSettings,
)
from ..engine.distributed.mesh import RankInfo
from .portions import Portion, divide
from .supervisor import ChildSpec, supervise

log = logging.getLogger(__name__)


def worker_specs(
    role: str,
    common: CommonSettings,
    portions: Sequence[Portion],
    group: GroupSettings,
    others: Sequence[Any],
    reserved: contextlib.ExitStack,
) -> dict[str, ChildSpec]:
    """Returns the processes of one worker, by address. Rank 0 takes `common.port`.

    Their ports stay reserved until `reserved` is closed. `others` are further settings for each.
    """
    wanted = [common.port] + [0] * (group.ep - 1)
    ports = [reserved.enter_context(reserve_port(common.host, p)).getsockname()[1] for p in wanted]
    addresses = [join_address(WILDCARDS.get(common.host, common.host), port) for port in ports]
    specs = {}
    for rank, (address, port, portion) in enumerate(zip(addresses, ports, portions, strict=True)):
        own = replace(common, port=port, max_model_len=portion.max_model_len)
        rank_flags = [group, RankSettings(rank, addresses)] if group.ep > 1 else []
        settings = [own, portion.engine, *others, *rank_flags]
        specs[address] = ChildSpec(role, settings, environment=portion.environment)
    return specs


def supervise_ranks(
    role: str,
    common: CommonSettings,
    engine: EngineSettings,
    group: GroupSettings,
    liveness: LivenessSettings,
    others: Sequence[Any],
) -> None:
    """Run all of a worker's ranks on this machine, until SIGINT or SIGTERM."""
    listen(common.host, common.port).close()
    checkpoint = Checkpoint.find(common.model, common.revision)
    (portions,) = divide(checkpoint, engine, common.max_model_len, [group.ep])
    checkpoint.weight_files()
    common = common.with_folder(checkpoint.folder)
    with contextlib.ExitStack() as reserved:
        specs = list(worker_specs(role, common, portions, group, others, reserved).values())
        probed = [liveness] + [replace(liveness, probe_port=None)] * (group.ep - 1)
        specs = [
            replace(spec, settings=[*spec.settings, own])
            for spec, own in zip(specs, probed, strict=True)
        ]
        supervise(
            [specs],
            lambda: log.info("all %d ranks are ready", group.ep),
            drain_seconds=common.drain_seconds,
            stall_seconds=liveness.stall_seconds,
        )


def find_rank_info(
    common: CommonSettings, group: GroupSettings, given: RankSettings
) -> RankInfo | None:
    """Returns None unless this process is one rank of several. Flags override torchrun."""
    rank, peers, local_rank, local_size = given.ep_rank, given.ep_peer, 0, 1
    if rank is None and "TORCHELASTIC_RUN_ID" in os.environ:
        if (size := _variable("WORLD_SIZE")) != group.ep:
            raise StartupError(f"torchrun started {size} processes, so give --ep {size}")
        rank, local_rank = _variable("RANK"), _variable("LOCAL_RANK")
        local_size = _variable("LOCAL_WORLD_SIZE")
        if not peers and size > 1:
            if common.port == 0:
                raise StartupError("under torchrun the ranks meet at --port, so it cannot be 0")
            host = common.host if is_loopback(common.host) else os.environ["MASTER_ADDR"]
            peers = [join_address(host, common.port)]
    if rank is None and peers:
        raise StartupError("--ep-peer needs --ep-rank")
    if rank is not None and rank >= group.ep:
        raise StartupError(f"--ep-rank {rank} needs an --ep of more than {rank}, not {group.ep}")
    if rank is None or group.ep == 1:
        return None
    if not peers and (rank > 0 or common.host in WILDCARDS):
        raise StartupError("--ep-rank needs --ep-peer HOST:PORT, the address of rank 0")
    for peer in peers:
        check_address(peer, "--ep-peer")
    return RankInfo(rank, group.ep, peers, group.ep_timeout, local_size, local_rank)


def _variable(name: str) -> int:
    if not (value := os.environ.get(name, "")).isdecimal():
        raise StartupError(f"under torchrun, {name} must be a number, not '{value}'")
    return int(value)
