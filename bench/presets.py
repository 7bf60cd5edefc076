"""The shapes of the generated workloads, and how flags change them."""

import math
import re
from dataclasses import dataclass, fields, replace

from .conversation import Tool
from .errors import BenchError
from .settings import WorkloadSettings


@dataclass(frozen=True)
class Shape:
    input_len: int = 128
    output_len: int = 32
    later_input_len: int = 16
    later_output_len: int = 32
    prefix_len: int = 0
    random_range_ratio: float = 0.0
    turns: int = 1
    think_time: float = 1.0
    tools: tuple[Tool, ...] = ()
    conversations: int = 8
    users: int = 4


def _agent(turns: int, result_tokens: int, *tools: Tool) -> Shape:
    return Shape(
        input_len=32,
        output_len=48,
        later_input_len=result_tokens,
        later_output_len=48,
        prefix_len=128,
        turns=turns,
        tools=tools,
        users=8,
    )


# Sized so that a model of a billion parameters takes about a minute on two cores.
DEFAULTS = {
    "random": Shape(conversations=16),
    "chat": Shape(turns=3),
    "agent": _agent(
        4, 48, Tool("read_file", 0.1, 0.5), Tool("search", 1.0, 5.0), Tool("run_tests", 4.0, 15.0)
    ),
}

PRESETS = {
    # arXiv 2603.13358: its two first turns, each with the shortest and the longest later turn.
    "chat": {
        f"ppd-{first}-{later}": Shape(
            input_len=first, output_len=first, later_input_len=later, turns=3
        )
        for first in (128, 1024)
        for later in (16, 1024)
    },
    # Log-normal fits to published tool times: 0.9 ± 3.6 s and 1.9 ± 2.1 s (arXiv 2511.02230), and
    # a median of 5.2 s with a p99 of 81 s (the vLLM blog, 2026-05-06).
    "agent": {
        "swe-bench": _agent(11, 256, Tool("run_command", 0.22, 11.0)),
        "bfcl": _agent(6, 256, Tool("search", 1.27, 10.2)),
        "coding": _agent(33, 2200, Tool("run_command", 5.2, 81.0)),
    },
}


def choose_shape(settings: WorkloadSettings) -> Shape:
    shape = DEFAULTS[settings.workload]
    if settings.preset is not None:
        presets = PRESETS.get(settings.workload, {})
        if settings.preset not in presets:
            known = "; ".join(f"{name} has {', '.join(names)}" for name, names in PRESETS.items())
            raise BenchError(
                f"--workload {settings.workload} has no preset '{settings.preset}': {known}"
            )
        shape = presets[settings.preset]
    given = {field.name: getattr(settings, field.name, None) for field in fields(Shape)}
    shape = replace(shape, **{name: value for name, value in given.items() if value is not None})
    if settings.tool:
        shape = replace(shape, tools=tuple(_parse_tool(text) for text in settings.tool))
        if len({tool.name for tool in shape.tools}) < len(shape.tools):
            raise BenchError("--tool names one tool twice")
    return shape


def _parse_tool(text: str) -> Tool:
    match = re.fullmatch(r"([A-Za-z0-9_-]{1,64})=(\d*\.?\d+)(?::(\d*\.?\d+))?", text)
    if match:
        tool = Tool(match[1], float(match[2]), float(match[3] or match[2]))
        if 0 < tool.median <= tool.p99 < math.inf:
            return tool
    raise BenchError(
        f"--tool '{text}': expected NAME=MEDIAN[:P99] in seconds, with 0 < MEDIAN <= P99, "
        "as in search=1:5"
    )
