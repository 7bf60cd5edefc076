"""A worker process, from loading the model to its exit."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from functools import partial

from ..wire import rpc
from ..wire.addresses import is_loopback, join_address, listen
from ..wire.errors import StartupError
from ..wire.settings import CommonSettings, EngineSettings
from .loading import Engine, load_engine
from .updates import send_updates
from .worker import Worker

log = logging.getLogger(__name__)


async def run_worker(
    role: str,
    service: Callable[[Worker], rpc.Handlers],
    common: CommonSettings,
    settings: EngineSettings,
    on_listening: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM."""
    listen(common.host, common.port).close()  # fail now, not after the model has loaded
    engine = load_engine(common, settings)
    worker = Worker(role, engine, is_loopback(common.host))
    shared = rpc.describe_handler(worker.report) | rpc.watch_handler(partial(send_updates, worker))
    server = rpc.new_server(shared | service(worker))
    try:
        port = server.add_insecure_port(join_address(common.host, common.port))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {join_address(common.host, common.port)}") from error
    # A full collection would otherwise walk all of torch's objects in the middle of a stream.
    gc.freeze()

    steps = asyncio.create_task(worker.steps.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, steps.cancel)
    await server.start()
    address = join_address(common.host, port)
    log.info("%s listens on %s: %s", worker.id, address, _summary(engine))
    on_listening(address)
    await asyncio.wait([steps])
    await server.stop(grace=None)
    worker.transport.close()
    if not steps.cancelled():
        steps.result()


def _summary(engine: Engine) -> str:
    kv_tokens = len(engine.pages) * engine.format.page_tokens
    return (
        f"{engine.kernels.description}, {kv_tokens} KV tokens ({engine.pages.nbytes >> 20} MiB), "
        f"sequences up to {engine.max_model_len}"
    )
