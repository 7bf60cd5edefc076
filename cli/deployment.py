"""`warmturn serve`: a router and its workers on this machine."""

import contextlib
import json
import shlex
import signal
from dataclasses import replace

from ..engine.models.families import read_spec
from ..router.model import Model
from ..wire.addresses import join_address, listen
from ..wire.checkpoint import Checkpoint
from ..wire.settings import (
    CommonSettings,
    DecodeSettings,
    EngineSettings,
    PoolAddresses,
    PoolSizes,
    RouterSettings,
)
from ..worker import limits, sizing
from .children import Children
from .flags import to_arguments

_ROUTER_BYTES = 250 << 20


def serve(
    common: CommonSettings,
    sizes: PoolSizes,
    engine: EngineSettings,
    decode: DecodeSettings,
    router: RouterSettings,
) -> None:
    """Run until SIGINT or SIGTERM, or until a child exits."""
    # All that can be checked cheaply comes before the download and the processes.
    listener = listen(common.host, common.port)
    checkpoint = Checkpoint.find(common.model)
    size = sizing.fit(
        checkpoint,
        read_spec(checkpoint),
        engine,
        common.max_model_len,
        workers=sizes.prefill + sizes.decode,
        memory=limits.available_memory() - _ROUTER_BYTES,
    )
    Model.load(checkpoint, router)
    checkpoint.weight_files()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Children() as children:
        # Children get the folder, so that all load one revision and none asks the hub again.
        local = replace(common, model=str(checkpoint.folder.absolute()))
        worker = replace(local, host="127.0.0.1", port=0, max_model_len=size.max_model_len)
        arguments = to_arguments(worker) + to_arguments(replace(engine, kv_tokens=size.kv_tokens))
        commands = [("prefill", arguments)] * sizes.prefill
        commands += [("decode", arguments + to_arguments(decode))] * sizes.decode
        addresses = children.addresses([children.start(*command) for command in commands])

        name = router.served_model_name or common.model
        pools = PoolAddresses(addresses[: sizes.prefill], addresses[sizes.prefill :])
        public = replace(router, served_model_name=name, api_key=None)
        arguments = to_arguments(local) + to_arguments(public) + to_arguments(pools)
        secrets = {"api_key": router.api_key} if router.api_key else None
        children.addresses([children.start("router", arguments, secrets, listener)])
        _announce(common.host, listener.getsockname()[1], name, bool(router.api_key))
        listener.close()
        children.watch()


def _announce(host: str, port: int, model: str, has_key: bool) -> None:
    url = "http://" + join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $WARMTURN_API_KEY"' if has_key else ""
    print(
        f"\nWarmturn is ready at {url}\n\n"
        f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}\n",
        flush=True,
    )
