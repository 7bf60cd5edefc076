"""Keeps what clients sent out of the router's log.

An exception's message may quote any value, so tracebacks are logged with types and frames only.
"""

import asyncio
import logging
import traceback
from typing import Any

log = logging.getLogger(__name__)


def keep_prompts_out_of_logs() -> None:
    """For every logger of this process, libraries' included, and for the running loop."""
    make_record = logging.getLogRecordFactory()

    def make_private_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.exc_info and (error := record.exc_info[1]):
            record.exc_info, record.exc_text = None, _describe(error)
        return record

    logging.setLogRecordFactory(make_private_record)
    asyncio.get_running_loop().set_exception_handler(_report)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The default prints the failed task's exception, or the callback's arguments."""
    message = context["message"].partition("(")[0]
    log.error("%s", message, exc_info=context.get("exception"))


def _describe(error: BaseException) -> str:
    seen: list[BaseException] = []
    lines, waiting = [], [error]
    while waiting:
        if (current := waiting.pop()) in seen:
            continue
        lines.append("It came from:\n" if seen else "Traceback (most recent call last):\n")
        seen.append(current)
        lines += [*traceback.format_tb(current.__traceback__), f"{type(current).__name__}\n"]
        waiting += filter(None, [current.__cause__ or current.__context__])
        waiting += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
    return "".join(lines).rstrip()
