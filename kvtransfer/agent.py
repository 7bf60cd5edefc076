"""A thin, typed layer over a NIXL agent. Only one thread may use it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..wire import worker_pb2 as pb
from ..wire.errors import StartupError

Pages = NDArray[np.uint8]  # [pages, page bytes]


class TransferError(Exception):
    """Pages did not arrive. The caller computes them instead."""


@dataclass(frozen=True)
class Read:
    handle: Any
    done: bool


class Agent:
    def __init__(self, name: str, pool: Pages, loopback: bool) -> None:
        if loopback:
            # Left alone, UCX listens on every interface.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
            os.environ.setdefault("UCX_TLS", "sm,tcp,self")
        # Failures reach our own log, with their request.
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
        os.environ.setdefault("UCX_LOG_LEVEL", "error")
        try:
            import nixl

            # NIXL's own progress thread would spin on a core; see `progress`.
            config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
            self._agent = nixl.nixl_agent(name, config)
            self.register(pool)
            metadata = self._agent.get_agent_metadata()
        except Exception as error:  # NIXL's errors share no base class
            raise StartupError(f"NIXL cannot start: {error}") from error
        self.source = pb.Source(agent=name, metadata=metadata, address=pool.ctypes.data)

    def register(self, pages: Pages) -> None:
        self._agent.register_memory([(pages.ctypes.data, pages.nbytes, 0, "")], "DRAM")

    def connect(self, source: pb.Source) -> None:
        self._agent.add_remote_agent(source.metadata)

    def disconnect(self, source: pb.Source) -> None:
        self._agent.remove_remote_agent(source.agent)

    def start_read(self, source: pb.Source, pages: Sequence[int], target: Pages) -> Read:
        """Read the source's pages into the first rows of `target`, which must be registered."""
        size = target.shape[1]
        local = [(target.ctypes.data + row * size, size, 0) for row in range(len(pages))]
        remote = [(source.address + page * size, size, 0) for page in pages]
        sides = [self._agent.get_xfer_descs(side, "DRAM") for side in (local, remote)]
        handle = self._agent.initialize_xfer("READ", *sides, source.agent)
        return Read(handle, _is_done(self._agent.transfer(handle)))

    def is_done(self, read: Read) -> bool:
        return read.done or _is_done(self._agent.check_xfer_state(read.handle))

    def progress(self) -> None:
        """Answer peers. Over TCP their reads stall unless this is called."""
        self._agent.get_new_notifs()


def _is_done(state: str) -> bool:
    if state == "ERR":
        raise TransferError("NIXL reported an error")
    return state == "DONE"
