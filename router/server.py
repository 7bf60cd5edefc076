"""A router process, from loading the tokenizer to its exit."""

import gc
import logging
import os
import socket
from collections.abc import Callable

import uvicorn

from ..wire.addresses import check_address, join_address
from ..wire.checkpoint import Checkpoint
from ..wire.errors import StartupError
from ..wire.settings import CommonSettings, PoolAddresses, RouterSettings
from .api.app import create_app
from .cluster import Cluster
from .model import Model
from .placer import Placer

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, cluster: Cluster) -> None:
        super().__init__(config)
        self._cluster = cluster

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Clients get an error of ours, before uvicorn would cut them off."""
        self._cluster.fail_requests("the router is stopping")
        await super().shutdown(sockets)


async def run_router(
    listener: socket.socket,
    common: CommonSettings,
    settings: RouterSettings,
    addresses: PoolAddresses,
    on_listening: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM."""
    if not addresses.decode_at:
        raise StartupError("the router needs at least one --decode-at HOST:PORT")
    for flag, given in (
        ("--prefill-at", addresses.prefill_at),
        ("--decode-at", addresses.decode_at),
    ):
        for address in given:
            check_address(address, flag)
    # Prompts are tokenized one at a time, so the tokenizer's thread pool would only take memory.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    model = Model.load(Checkpoint.find(common.model), settings)
    cluster = Cluster(addresses, model.config_digest)
    placer = Placer(cluster, settings)
    config = uvicorn.Config(
        create_app(model, cluster, placer, settings.api_key, common.max_model_len),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    config.load()
    gc.freeze()
    async with cluster.watching():
        address = join_address(common.host, listener.getsockname()[1])
        log.info("listens on http://%s", address)
        on_listening(address)
        await _Server(config, cluster).serve([listener])
