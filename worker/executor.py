"""Executes plans on the step thread."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ..engine.policy import Company
from ..engine.runner import Runner
from ..engine.step import Plan, Result
from ..wire.costs import Work


@dataclass(frozen=True)
class Outcome:
    results: list[Result]
    work: Work  # what `seconds` paid for
    seconds: float
    company: Company = field(default_factory=Company)


class Executor:
    """For a worker of one rank."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")

    @property
    def called(self) -> bool:
        """Whether there must be a step even if the plan is empty."""
        return False

    async def execute(self, plan: Plan) -> Outcome:
        loop, started = asyncio.get_running_loop(), time.monotonic()
        results = await loop.run_in_executor(self._thread, self._runner.execute, plan)
        return Outcome(results, plan.work(), time.monotonic() - started)
