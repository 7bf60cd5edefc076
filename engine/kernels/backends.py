"""Chooses the kernels that a worker runs on: the fastest that load and agree with the reference."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

import torch

from ...common.errors import StartupError
from .check.startup import check_kernels
from .check.trial import Mismatch
from .interface import KernelConfig, Kernels
from .reference import ReferenceKernels

log = logging.getLogger(__name__)


class _Unavailable(Exception):
    """A backend is not installed, or has no kernel for this model."""


def load_kernels(backend: str, threads: int, config: KernelConfig) -> Kernels:
    """Returns the named backend, or for `auto` the fastest that passes its check.

    A backend that is asked for by name is never replaced: its failure raises StartupError.
    """
    fast = _FASTEST_FIRST[config.device.type]
    if backend not in ("auto", "reference", *fast):
        raise StartupError(f"--backend {backend} does not run on --device {config.device.type}")
    names = [name for name in fast if backend in ("auto", name)]
    for name, successor in zip(names, [*names[1:], "slow reference"], strict=False):
        try:
            # The check gets its own instance, so that its memory is freed with it.
            check_kernels(fast[name](threads, config), config)
            torch.cuda.empty_cache()
            return fast[name](threads, config)
        except StartupError:
            raise
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"not enough memory to check the {name} backend: {error}") from error
        except Exception as error:  # a compiler can raise anything
            problem = _describe(error)
            if backend == name:
                raise StartupError(f"--backend {name} cannot be used: {problem}") from error
            log.warning("falling back from %s to the %s backend: %s", name, successor, problem)
            log.debug("the %s backend failed here", name, exc_info=True)
    return ReferenceKernels(threads, config.device)


def _describe(error: Exception) -> str:
    if isinstance(error, _Unavailable):
        return str(error)
    if isinstance(error, Mismatch):
        return f"it failed its check at start: {error}"
    return f"it failed its check at start: {type(error).__name__}: {str(error).strip()[:500]}"


def _cpu(threads: int, config: KernelConfig) -> Kernels:
    try:
        from .cpu import CpuKernels, choose_arithmetic
    except ImportError as error:
        cause = "was not built" if error.name == __package__ else f"does not load ({error})"
        advice = "install a C++17 compiler and reinstall warmturn"
        raise _Unavailable(f"the C++ extension {cause}; {advice}") from error
    return CpuKernels(threads, arithmetic=choose_arithmetic(config))


def _triton(threads: int, config: KernelConfig) -> Kernels:
    _require("triton")
    from .cuda.backend import CudaKernels

    torch.set_num_threads(threads)
    return CudaKernels(config)


def _cuda(threads: int, config: KernelConfig) -> Kernels:
    _require("triton")
    _require("flashinfer")
    from .cuda.backend import CudaKernels
    from .cuda.flashinfer_plans import FlashInfer

    if shape := FlashInfer.lacks(config):
        raise _Unavailable(f"FlashInfer has no attention for {shape}, but --backend triton has")
    torch.set_num_threads(threads)
    return CudaKernels(config, FlashInfer(config))


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise _Unavailable(f"{package} is not installed; install Warmturn's cuda extra")


_FASTEST_FIRST: dict[str, dict[str, Callable[[int, KernelConfig], Kernels]]] = {
    "cpu": {"cpu": _cpu},
    "cuda": {"cuda": _cuda, "triton": _triton},
}
