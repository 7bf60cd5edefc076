"""The settings of expert parallelism."""

from dataclasses import dataclass, field
from typing import Literal

from .settings import _flag

Overlap = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class GroupSettings:
    ep: int = _flag(1, "Expert-parallel ranks in each worker.", min=1, max=1024)
    ep_timeout: float = _flag(
        5.0, "Seconds that a rank may be silent before its group goes on without it.", min=1
    )


@dataclass(frozen=True)
class RankSettings:
    ep_rank: int | None = _flag(
        None, "Run only this rank. Default: torchrun's RANK, or else all of them here.", min=0
    )
    ep_peer: list[str] = field(
        default_factory=list,
        metadata={
            "help": "With --ep-rank: rank 0's address, and any other ranks'. Repeatable.",
            "metavar": "HOST:PORT",
        },
    )


@dataclass(frozen=True)
class OverlapSettings:
    overlap: Overlap = field(
        default="auto", metadata={"help": "With --ep: hide MoE communication behind compute."}
    )


@dataclass(frozen=True)
class PrefillRanks:
    prefill_ep: int | None = _flag(
        None, "Ranks in each prefill worker. Default: --ep.", min=1, max=1024
    )
