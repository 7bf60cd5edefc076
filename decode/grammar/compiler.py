"""Compiles grammars in sandboxes, keeps the recent ones, and starts each request's masks."""

import asyncio
import contextlib
import hashlib
import subprocess
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from ...common.errors import RequestError
from ...wire import worker_pb2 as pb
from . import matcher
from .constraint import MaskStream, WaitBudget
from .errors import GrammarError, receive
from .sandbox import Sandbox, SandboxJob

# A grammar is first given little time, so that costly ones queue only behind each other.
_QUICK_SECONDS = 0.25
_MOST_QUICK, _MOST_SLOW = 4, 2
_MOST_REFUSALS = 256
_CACHE_BYTES = 128 << 20
_PROCESS_BYTES = 4 << 20  # what an idle sandbox takes beside its grammar


class Grammars:
    """A tree of processes: one has the tokenizer, one has each compiled grammar, and one makes each
    request's masks.

    A request's process is a fork of its grammar's, so repeated tools are compiled once, and nothing
    that a request does to its matcher reaches another. A request that is cancelled kills whatever
    works for it. Any process that dies is started again when it is next needed.
    """

    def __init__(
        self, folder: Path, vocab_size: int, most_requests: int, wake: Callable[[], None]
    ) -> None:
        """`wake` is called when a mask arrives that the scheduler was waiting for."""
        self._load = partial(matcher.load_tokenizer, folder / "tokenizer.json", vocab_size)
        self._wake, self._budget = wake, WaitBudget()
        self._tokenizers: dict[int, tuple[Sandbox, subprocess.Popen[bytes]]] = {}  # by end token
        self._cache: OrderedDict[bytes, tuple[Sandbox, int]] = OrderedDict()  # least recent first
        self._loading = asyncio.Lock()
        self._quick, self._slow = asyncio.Semaphore(_MOST_QUICK), asyncio.Semaphore(_MOST_SLOW)
        self._refusals: OrderedDict[bytes, tuple[str, str | None]] = OrderedDict()  # with `param`
        self._running = asyncio.Semaphore(most_requests)
        self._same_grammar: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def start(
        self, grammar: pb.Grammar, stop_tokens: Sequence[int], replies: Mapping[int, Sequence[int]]
    ) -> MaskStream:
        """The masks for each choice's reply so far, to be closed after use. Raises RequestError."""
        job = partial(matcher.serve_masks, replies, list(stop_tokens))
        key = hashlib.sha256(grammar.SerializeToString()).digest()
        try:
            with contextlib.ExitStack() as undo:
                async with self._same_grammar.setdefault(key, asyncio.Lock()):
                    await self._compiled(key, grammar)
                    await self._running.acquire()
                    undo.callback(self._running.release)
                    undo.callback((sandbox := Sandbox()).close)
                    # It is compiled again if it was evicted during the wait for a place.
                    await sandbox.fork_from(await self._compiled(key, grammar), job)
                first = [await receive(sandbox) for _ in replies]
                return MaskStream(sandbox, first, self._budget, self._wake, undo.pop_all().close)
        except GrammarError as error:
            raise error.for_client(grammar) from error
        except OSError as error:  # no descriptors or processes are left
            message = f"the decode worker cannot start a process for the grammar: {error}"
            raise RequestError(message, status=503, code="grammar_unavailable") from error

    def close(self) -> None:
        while self._cache:
            self._cache.popitem()[1][0].close(kill=False)
        while self._tokenizers:
            self._drop_tokenizer(next(iter(self._tokenizers)))

    async def _compiled(self, key: bytes, grammar: pb.Grammar) -> Sandbox:
        if key in self._cache and self._cache[key][0].has_ended:
            self._cache.pop(key)[0].close()
        if key in self._refusals:
            message, param = self._refusals[key]
            raise RequestError(message, param=param, code="unsupported_schema")
        if key not in self._cache:
            try:
                self._cache[key] = await self._compile_in_turn(grammar)
            except RequestError as error:
                if error.status == 400:
                    self._refusals[key] = error.message, error.param
                    if len(self._refusals) > _MOST_REFUSALS:
                        self._refusals.popitem(last=False)
                raise
        self._cache.move_to_end(key)
        while len(self._cache) > 1 and sum(size for _, size in self._cache.values()) > _CACHE_BYTES:
            self._cache.popitem(last=False)[1][0].close(kill=False)
        return self._cache[key][0]

    async def _compile_in_turn(self, grammar: pb.Grammar) -> tuple[Sandbox, int]:
        try:
            async with self._quick:
                return await self._compile(grammar, _QUICK_SECONDS)
        except RequestError as error:
            if not (isinstance(error.__cause__, GrammarError) and error.__cause__.timed_out):
                raise
        async with self._slow:
            return await self._compile(grammar, matcher.COMPILE_SECONDS)

    async def _compile(self, grammar: pb.Grammar, seconds: float) -> tuple[Sandbox, int]:
        with contextlib.ExitStack() as undo:
            job = partial(matcher.compile_grammar, grammar.source, grammar.client_grammar, seconds)
            sandbox = await self._fork_tokenizer(grammar, job, undo)
            try:
                loaded = await receive(sandbox)
            except GrammarError as error:
                if len(grammar.schemas) > 1:
                    await self._blame_a_schema(grammar, seconds)
                raise error.for_client(grammar) from error
            undo.pop_all()
            return sandbox, loaded.bytes + _PROCESS_BYTES

    async def _blame_a_schema(self, grammar: pb.Grammar, seconds: float) -> None:
        """Raises the error of the first schema that cannot be compiled alone, if there is one."""
        lines = grammar.source.split("\n")
        sources = ["start:" + lines[each.line].partition(":")[2] for each in grammar.schemas]
        with contextlib.ExitStack() as undo:
            job = partial(matcher.check_each, sources, grammar.client_grammar, seconds)
            sandbox = await self._fork_tokenizer(grammar, job, undo)
            for schema in grammar.schemas:
                try:
                    await receive(sandbox)
                except GrammarError as error:
                    raise error.for_client(grammar, schema.param) from error

    async def _fork_tokenizer(
        self, grammar: pb.Grammar, job: SandboxJob, undo: contextlib.ExitStack
    ) -> Sandbox:
        end = grammar.end_token
        async with self._loading:
            if end in self._tokenizers and self._tokenizers[end][0].has_ended:
                self._drop_tokenizer(end)
            if end not in self._tokenizers:
                await self._load_tokenizer(end)
        undo.callback((sandbox := Sandbox()).close)
        await sandbox.fork_from(self._tokenizers[end][0], job)
        return sandbox

    async def _load_tokenizer(self, end_token: int) -> None:
        sandbox = Sandbox()
        self._tokenizers[end_token] = sandbox, sandbox.spawn(partial(self._load, end_token))
        with contextlib.ExitStack() as undo:
            undo.callback(self._drop_tokenizer, end_token)
            try:
                await receive(sandbox)
            except GrammarError as error:
                message = f"the decode worker cannot use its tokenizer.json for grammars: {error}"
                raise RequestError(message, status=500, code="grammar_unavailable") from error
            undo.pop_all()

    def _drop_tokenizer(self, end_token: int) -> None:
        sandbox, process = self._tokenizers.pop(end_token)
        sandbox.close(kill=False)
        process.kill()
        process.wait()
