"""The communication lane: collectives run on it, in order, while the caller computes."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import Store

_Value = TypeVar("_Value")

# Heartbeats find a lost rank. This only ends a wait on one that stays stopped for good.
_LAST_RESORT = timedelta(hours=1)
_CONNECT_TIMEOUT = timedelta(seconds=30)


class GroupBroken(Exception):
    """This epoch's collectives are over. The step can be run again in the next."""


class Collectives:
    """Blocking calls among the ranks of one epoch, which are numbered from 0 without gaps."""

    def __init__(self, store: Store, place: int, size: int, host: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # By default gloo listens on whatever the host's name resolves to.
        options._devices = [gloo.create_device(hostname=host)]
        options._threads, options._timeout = 1, _CONNECT_TIMEOUT
        self._group, self._size = gloo(store, place, size, options), size

    def all_to_all(
        self, out: NDArray[Any], rows: NDArray[Any], coming: Sequence[int], going: Sequence[int]
    ) -> None:
        """If the ranks' counts do not agree, gloo aborts the process."""
        tensors = torch.from_numpy(out), torch.from_numpy(rows)
        self._group.alltoall_base(*tensors, coming, going, _LAST_RESORT).wait()

    def swap(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Send each rank its row of integers, and get one from each."""
        going, ones = np.array(rows, np.int64), [1] * self._size
        self.all_to_all(coming := np.empty_like(going), going, ones, ones)
        result: list[list[int]] = coming.tolist()
        return result


class Lane:
    """A collective cannot be cancelled, so a broken lane is left behind, with its buffers."""

    def __init__(self, connect: Callable[[], Collectives]) -> None:
        self.connected = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[Collectives], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._problem: Future[str] = Future()
        self._ending = threading.Lock()
        threading.Thread(target=self._work, args=(connect,), name="lane", daemon=True).start()

    def start(self, job: Callable[[Collectives], _Value]) -> Future[_Value]:
        done: Future[_Value] = Future()
        self._jobs.put((job, done))
        return done

    def wait(self, done: Future[_Value]) -> _Value:
        either: list[Future[Any]] = [done, self._problem]
        wait(either, return_when=FIRST_COMPLETED)
        if not done.done():
            raise GroupBroken(self._problem.result())
        return done.result()

    def abandon(self, problem: str) -> None:
        with self._ending:
            if not self._problem.done():
                self._problem.set_result(problem)
        self._jobs.put(None)

    def _work(self, connect: Callable[[], Collectives]) -> None:
        """Returning closes the connections, which fails whoever waits for this rank."""
        try:
            collectives = connect()
            self.connected = True
            while (item := self._jobs.get()) and not self._problem.done():
                job, done = item
                done.set_result(job(collectives))
        except Exception as error:
            self.abandon(str(error).partition("\n")[0])
