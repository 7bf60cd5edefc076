"""Settings for who may call a worker, and whether the calls are encrypted."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class SecuritySettings:
    cluster_token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "The secret that workers require of callers. `serve` makes one."},
    )
    cluster_tls_ca: Path | None = field(
        default=None, metadata={"help": "Call workers over TLS, trusting this PEM file."}
    )
    cluster_tls_cert: Path | None = field(
        default=None, metadata={"help": "The workers' PEM certificate chain."}
    )
    cluster_tls_key: Path | None = field(
        default=None, metadata={"help": "The workers' PEM private key."}
    )
    cluster_tls_name: str = field(
        default="warmturn",
        metadata={"help": "The name in the workers' certificates, whatever their addresses."},
    )
