"""Connects a gloo group, for expert-parallel ranks and for tensor-parallel shards."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store


def connect_gloo(
    store: Store, place: int, size: int, host: str, timeout: timedelta | None = None
) -> Any:
    """Returns when all its ranks have called it. The default timeout is torch's."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # By default gloo listens on whatever the host's name resolves to.
    options._devices = [gloo.create_device(hostname=host)]
    options._threads, options._timeout = 1, timeout or options._timeout
    return gloo(store, place, size, options)
