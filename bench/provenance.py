"""Records what a run was made with, leaving out secrets."""

import math
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from .client import public_url
from .settings import Settings


def describe_settings(settings: Settings) -> dict[str, Any]:
    values = settings.by_name()
    del values["api_key"]
    values["url"] = public_url(settings.server.url)
    values["header"] = [re.split("[=:]", text)[0] for text in settings.server.header]
    # JSON has neither paths nor infinity.
    return {
        name: str(value) if isinstance(value, Path) or value == math.inf else value
        for name, value in values.items()
    }


def describe_hardware() -> dict[str, Any]:
    """The client's machine. No API tells us the server's."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": _processor(),
        "cores": usable,
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "warmturn": metadata.version("warmturn"),
    }


def _processor() -> str:
    try:
        match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        match = None
    return match[1] if match else platform.processor() or platform.machine()
