"""The flags of `warmturn bench`. Every warmturn process imports this: add no heavy imports."""

# ruff: noqa: RUF009 - `_flag` and `_repeatable` return dataclass fields, not shared defaults.

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .errors import BenchError

Endpoint = Literal["/v1/chat/completions", "/v1/completions"]
CHAT: Endpoint = "/v1/chat/completions"
COMPLETIONS: Endpoint = "/v1/completions"

ToolChoice = Literal["named", "required", "auto", "text"]
TimeUnit = Literal["s", "ms", "us", "ns"]


def _flag(default: Any, text: str, **details: Any) -> Any:
    return field(default=default, metadata={"help": text, **details})


def _repeatable(text: str, metavar: str) -> Any:
    return field(default_factory=list, metadata={"help": f"{text} Repeatable.", "metavar": metavar})


@dataclass(frozen=True)
class ServerSettings:
    url: str = _flag("http://127.0.0.1:8000", "The server, with or without /v1.")
    model: str | None = _flag(None, "The model to ask for. Default: the server's first.")
    served_model_name: str | None = _flag(
        None, "Wins over --model, so serve's config fits.", first=True
    )
    api_key: str | None = _flag(None, "Sent as a bearer token; never written to a result.")
    header: list[str] = _repeatable("An extra HTTP header.", "NAME=VALUE")
    endpoint: Endpoint = _flag(CHAT, "Where prompts go; a base model needs /v1/completions.")
    extra_body: str | None = _flag(None, "Fields added to every request.", metavar="JSON")
    temperature: float | None = _flag(None, "Default: 0, or what a request file says.", min=0)
    ignore_eos: bool = _flag(True, "Ask for replies of exactly the planned length.")
    request_timeout: float = _flag(600.0, "Seconds after which a request has failed.", min=0.001)
    max_model_len: int | None = _flag(
        None, "Skip trace records longer than this. Default: the server's limit.", min=1
    )


@dataclass(frozen=True)
class WorkloadSettings:
    workload: str = _flag("chat", "What to send.", metavar="chat|agent|random|FILE")
    preset: str | None = _flag(
        None,
        "Published shapes. chat: ppd-128-16, ppd-128-1024, ppd-1024-16, ppd-1024-1024. "
        "agent: swe-bench, bfcl, coding.",
    )
    input_len: int | None = _flag(None, "Tokens in a first turn's prompt.", min=1)
    output_len: int | None = _flag(None, "Tokens in a first turn's reply.", min=1)
    later_input_len: int | None = _flag(None, "New tokens in a later turn or tool result.", min=1)
    later_output_len: int | None = _flag(None, "Tokens in a later turn's reply.", min=1)
    prefix_len: int | None = _flag(None, "Tokens in the system prompt that all share.", min=0)
    random_range_ratio: float | None = _flag(
        None, "Vary each length by up to this share, either way.", min=0, max=1
    )
    turns: int | None = _flag(None, "Requests in a conversation.", min=1)
    think_time: float | None = _flag(None, "Mean seconds from a reply to the next turn.", min=0)
    tool: list[str] = _repeatable("An agent's tool and its seconds.", "NAME=MEDIAN[:P99]")
    tool_choice: ToolChoice = _flag(
        "named", "How an agent's calls are forced; `text` is for servers without tool calling."
    )
    input_scale: float = _flag(1.0, "Multiply prompt lengths; real text is not cut.", min=1e-6)
    output_scale: float = _flag(1.0, "Multiply reply lengths.", min=1e-6)
    time_scale: float = _flag(1.0, "Multiply a trace's times, and think and tool times.", min=0)
    time_unit: TimeUnit | None = _flag(
        None, "Of a trace's timestamps and delays. Default: its layout's, if the values agree."
    )
    hash_block_size: int | None = _flag(
        None, "Tokens for each of a trace's hash_ids. Default: Mooncake's 512, Bailian's 16.", min=1
    )
    seed: int = _flag(0, "Fixes lengths, tools, pauses and arrivals.")
    salt: str | None = _flag(
        None, "Fixes the prompts' words; `none` also leaves real text as it is. Default: random."
    )


@dataclass(frozen=True)
class LoadSettings:
    max_requests: int | None = _flag(None, "Send this many requests at most.", min=1)
    conversations: int | None = _flag(None, "Start this many conversations at most.", min=1)
    duration: float | None = _flag(None, "Start conversations for this many seconds.", min=0.001)
    request_rate: float | None = _flag(
        None, "Open loop: new conversations a second; `inf` starts all at once.", min=1e-6
    )
    burstiness: float = _flag(1.0, "1 is Poisson, less is burstier, `inf` is even.", min=0.01)
    max_concurrency: int | None = _flag(
        None, "Conversations at once: the users of a closed loop, or a cap on an open one.", min=1
    )
    ignore_timestamps: bool = _flag(False, "Replay a trace in a closed loop.")
    background_rate: float = _flag(0.0, "One-shot requests a second, reported apart.", min=0)
    background_input_len: int = _flag(256, "Tokens in a background prompt.", min=1)
    background_output_len: int = _flag(16, "Tokens in a background reply.", min=1)
    num_warmups: int = _flag(2, "Unmeasured requests, on other prompts, sent first.", min=0)
    goodput: list[str] = _repeatable("A latency target: ttft, tpot or e2el.", "NAME:MS")
    sweep: bool = _flag(False, "Find the highest --request-rate that meets --goodput.")
    sweep_attainment: float = _flag(
        0.9, "The share of requests that must meet the targets.", min=0.01, max=1
    )
    sweep_steps: int = _flag(8, "Try this many rates at most.", min=1)


@dataclass(frozen=True)
class OutputSettings:
    json: Path | None = _flag(None, "Write the figures and every request here.", metavar="FILE")
    html: Path | None = _flag(None, "Write a report with plots here.", metavar="FILE")
    label: str | None = _flag(None, "This run's name in reports and comparisons.")
    dry_run: bool = _flag(False, "Describe what would be sent, and send nothing.")


@dataclass(frozen=True)
class CompareSettings:
    results: list[Path] = field(
        metadata={"argument": True, "help": "Files written by --json; the first is the baseline."}
    )
    html: Path | None = _flag(None, "Write the comparison with plots here.", metavar="FILE")


@dataclass(frozen=True)
class BenchSettings:
    server: ServerSettings = field(default_factory=ServerSettings)
    workload: WorkloadSettings = field(default_factory=WorkloadSettings)
    load: LoadSettings = field(default_factory=LoadSettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        # A flag's range check lets `nan` and `inf` through.
        for name, value in self.by_name().items():
            may_be_infinite = name in ("request_rate", "burstiness")
            if isinstance(value, float) and not (
                math.isfinite(value) or (may_be_infinite and value > 0)
            ):
                raise BenchError(f"{flag(name)} must be a finite number, not {value}")

    def by_name(self) -> dict[str, Any]:
        groups = (self.server, self.workload, self.load, self.output)
        return {
            name: value for group in groups for name, value in dataclasses.asdict(group).items()
        }


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
