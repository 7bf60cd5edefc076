"""Chooses the kernels that a worker runs on."""

import logging

from ...wire.errors import StartupError
from .interface import Duty, Kernels
from .reference import ReferenceKernels

log = logging.getLogger(__name__)


def load_kernels(backend: str, threads: int, duty: Duty | None = None) -> Kernels:
    if backend == "reference":
        return ReferenceKernels(threads)
    try:
        from .cpu import CpuKernels
    except ImportError as error:
        cause = "was not built" if error.name == __package__ else f"does not load ({error})"
        problem = f"the C++ extension {cause}; install a C++17 compiler and reinstall warmturn"
        if backend == "cpu":
            raise StartupError(f"--backend cpu cannot be used: {problem}") from error
        log.warning("running on the slow reference backend: %s", problem)
        return ReferenceKernels(threads)
    return CpuKernels(threads)
