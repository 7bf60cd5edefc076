"""Runs the preparation of requests in threads, so that the event loop only moves tokens.

Preparation is a coroutine, since it may have to ask a worker. All of it runs in a lane's thread,
but for the calls wrapped in `on_loop`, during which the thread is free for other requests.
"""

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")
_Call = Callable[[], Awaitable[Any]]

_SWITCH_SECONDS = 0.0005


def share_the_interpreter() -> None:
    """The loop gives up the GIL at each system call, and by default then waits 5 ms for it."""
    sys.setswitchinterval(_SWITCH_SECONDS)


def on_loop(
    function: Callable[_Arguments, Awaitable[_Result]],
) -> Callable[_Arguments, Awaitable[_Result]]:
    """The only kind of function that a coroutine in a lane may wait for."""

    @types.coroutine
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Generator[_Call, Any, _Result]:
        result: _Result = yield partial(function, *args, **kwargs)
        return result

    return call


@dataclass(frozen=True)
class _Done(Generic[_Result]):
    result: _Result


class Lane:
    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)

    async def run(self, start: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
        loop, work = asyncio.get_running_loop(), _drive(start)
        resume = partial(work.send, None)
        while True:
            step = await loop.run_in_executor(self._threads, _advance, resume)
            if isinstance(step, _Done):
                result: _Result = step.result
                return result
            try:
                resume = partial(work.send, await step())
            except Exception as error:
                resume = partial(work.throw, error)


def _drive(start: Callable[[], Coroutine[Any, Any, _Result]]) -> Generator[_Call, Any, _Result]:
    """Work that is cancelled while it waits for a thread is never begun."""
    return (yield from start().__await__())


def _advance(resume: Callable[[], _Call]) -> _Call | _Done[Any]:
    try:
        return resume()
    except StopIteration as end:
        return _Done(end.value)
