"""The same tests run on a GPU, and with TRITON_INTERPRET=1 on the CPU."""

from importlib.util import find_spec

import pytest
import torch

from tests.gpu.duties import DEVICE, INTERPRETED
from warmturn.engine.kernels.cuda.backend import CudaKernels

HAS_FLASHINFER = find_spec("flashinfer") is not None


def pytest_report_header():
    where = "Triton's interpreter" if INTERPRETED else "no GPU"
    if torch.cuda.is_available() and not INTERPRETED:
        where = torch.cuda.get_device_name()
    absent = "" if HAS_FLASHINFER else "; FlashInfer is not installed, so it is not tested"
    return f"device: {where}; torch {torch.__version__}{absent}"


def pytest_collection_modifyitems(config, items):
    absent = {"gpu_only": INTERPRETED, "flashinfer": not HAS_FLASHINFER}
    left_out = [item for item in items if any(absent.get(m.name) for m in item.iter_markers())]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def device():
    if not INTERPRETED and not torch.cuda.is_available():
        problem = f"torch {torch.__version__} sees no GPU; `make check-cuda` runs without one"
        pytest.exit(problem, returncode=1)
    return DEVICE


@pytest.fixture
def triton_kernels(device):
    """Makes the backend for a duty, without FlashInfer."""
    torch.manual_seed(0)
    return CudaKernels


@pytest.fixture
def flashinfer_kernels(device, monkeypatch):
    from tests.gpu import flashinfer_on_cpu
    from warmturn.engine.kernels.cuda.flashinfer_plans import FlashInfer

    if INTERPRETED:
        flashinfer_on_cpu.install(monkeypatch)
    torch.manual_seed(0)

    def make(duty):
        assert FlashInfer.lacks(duty) is None
        return CudaKernels(duty, FlashInfer(duty))

    return make


@pytest.fixture(params=["triton", pytest.param("flashinfer", marks=pytest.mark.flashinfer)])
def either_kernels(request):
    return request.getfixturevalue(f"{request.param}_kernels")
