"""Settings for telling a slow process from a dead one."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StallSettings:
    stall_seconds: float = field(
        default=300.0,
        metadata={"help": "A step or a silence this long is a stall.", "min": 1, "max": 1e6},
    )


@dataclass(frozen=True)
class LivenessSettings(StallSettings):
    probe_port: int | None = field(
        default=None,
        metadata={
            "help": "The HTTP port for /health, /ready and /metrics.",
            "min": 0,
            "max": 65535,
        },
    )
