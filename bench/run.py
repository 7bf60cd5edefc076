"""One whole run: warm-up, then a measurement or a sweep of them."""

import asyncio
import math
import resource
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from types import FrameType

import uvloop

from .client import Client
from .dialogue import Dialogue
from .driver import Driver
from .errors import BenchError
from .plan import make_plan
from .progress import ProgressBar
from .provenance import describe_hardware, describe_settings
from .result import Measurement, RequestRecord, Result, Sweep, SweepStep
from .settings import Settings
from .sweep import FIRST_RATE, STEP_SECONDS, next_rate
from .tally import parse_targets
from .words import NO_SALT, Wording
from .workload import Workload

INTERRUPTED = "interrupted"
# Answers that every later request would get too.
_HOPELESS = (301, 302, 307, 308, 400, 401, 403, 404, 405, 422, 501)


def checked(settings: Settings) -> Settings:
    """Refuse what cannot work, and fill in a sweep's first step."""
    load = settings.load
    targets = parse_targets(load.goodput)
    if not load.sweep:
        return settings
    if targets is None:
        raise BenchError("--sweep needs a target, as in --goodput ttft:500 --goodput tpot:50")
    if load.request_rate == math.inf:
        raise BenchError("--sweep starts from --request-rate, which must be finite")
    if settings.workload.salt == NO_SALT:
        raise BenchError("--sweep needs a salt, or each rate would hit the cache of the one before")
    # A fixed count turns high rates into one short burst, which a server survives too easily.
    duration = load.duration or (None if load.max_requests or load.conversations else STEP_SECONDS)
    load = replace(load, request_rate=load.request_rate or FIRST_RATE, duration=duration)
    return replace(settings, load=load)


class Run:
    def __init__(
        self, settings: Settings, keep: Callable[[RequestRecord], None] = lambda record: None
    ) -> None:
        self._settings = checked(settings)
        self._keep = keep
        self._client = Client(settings.server)
        # Made now so that a wrong flag or file is reported before the server is needed.
        self._name = Workload(self._settings).name
        self._salt = settings.workload.salt or secrets.token_hex(6)
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._latest: Measurement | None = None
        self._steps: list[SweepStep] = []
        self._stopped: str | None = None

    def measure(self) -> Result:
        """Whatever stops a run after its first request, the result holds what was measured."""
        _allow_many_connections()
        try:
            uvloop.run(self._measure_until_stopped())
        except* (asyncio.CancelledError, KeyboardInterrupt):
            self._stopped = INTERRUPTED
        except* BenchError as group:
            self._stopped = str(_first_leaf(group))
        if self._latest is None:
            raise KeyboardInterrupt if self._stopped == INTERRUPTED else BenchError(self._stopped)
        return self._result(self._latest)

    async def _measure_until_stopped(self) -> None:
        task = asyncio.create_task(self._measure())
        with _on_stop(lambda *_: task.get_loop().call_soon_threadsafe(task.cancel)):
            await task

    async def _measure(self) -> None:
        async with self._client:
            with ProgressBar() as progress:
                await self._client.discover()
                await self._warm_up()
                if self._settings.load.sweep:
                    await self._sweep(progress)
                else:
                    await self._step(self._settings, self._salt, progress)

    async def _warm_up(self) -> None:
        wording = Wording(secrets.token_hex(6))
        workload = Workload(self._settings)
        replies = [
            await self._client.negotiate(Dialogue(item, wording, self._settings).ask(item.turns[0]))
            for item in workload.warm_up()
        ]
        if replies and all(reply.status in _HOPELESS for reply in replies):
            reply = replies[0]
            sent_tools = workload.has_tools and self._settings.workload.tool_choice != "text"
            hint = " (--tool-choice text sends no tools)" * (sent_tools and reply.status == 400)
            raise BenchError(
                f"{self._client.address} refuses the warm-up request with HTTP {reply.status}: "
                f"{reply.error_detail}{hint}"
            )

    async def _step(self, settings: Settings, salt: str, progress: ProgressBar) -> Measurement:
        workload = Workload(settings, self._client.context_limit)
        # Reading a large trace never yields to the loop, so cancelling would not stop it.
        with _on_stop(_cancel_now):
            plan = make_plan(workload, settings.workload.time_scale)
        driver = Driver(self._client, workload, settings, salt, len(self._steps), self._keep)
        total = None if workload.endless else plan.requests
        title = f"{workload.name}, {workload.describe_load()}"
        watcher = asyncio.create_task(progress.follow(title, total, driver.tally))
        try:
            await driver.run()
        finally:
            watcher.cancel()
            self._latest = driver.measurement()
        return self._latest

    async def _sweep(self, progress: ProgressBar) -> None:
        load = self._settings.load
        rate = load.request_rate
        while rate is not None and len(self._steps) < load.sweep_steps:
            settings = replace(self._settings, load=replace(load, request_rate=rate))
            measured = await self._step(settings, f"{self._salt}/{len(self._steps)}", progress)
            passed = (measured.attainment or 0) >= load.sweep_attainment
            self._steps.append(SweepStep(**dict(measured), request_rate=rate, passed=passed))
            rate = next_rate([(step.request_rate, step.passed) for step in self._steps])

    def _result(self, shown: Measurement) -> Result:
        sweep = None
        if self._steps:
            steps = sorted(self._steps, key=lambda step: step.request_rate)
            best = next((step for step in reversed(steps) if step.passed), None)
            sweep = Sweep(highest_rate=best.request_rate if best else None, steps=self._steps)
            shown = best or steps[0]
        return Result(
            **{name: getattr(shown, name) for name in Measurement.model_fields},
            label=self._settings.output.label,
            started_at=self._started_at,
            workload=self._name,
            model=self._client.model,
            salt=self._salt,
            stopped=self._stopped,
            refused_fields=self._client.refused_fields,
            sweep=sweep,
            settings=describe_settings(self._settings),
            hardware=describe_hardware(),
        )


@contextmanager
def _on_stop(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Handle Ctrl-C, and the SIGTERM that `timeout`, Docker and Kubernetes send."""
    previous = {stop: signal.signal(stop, handler) for stop in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for stop, restored in previous.items():
            signal.signal(stop, restored)


def _cancel_now(*_: object) -> None:
    raise asyncio.CancelledError


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files would be a hidden cap on streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
