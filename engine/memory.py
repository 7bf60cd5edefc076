"""Large zeroed host buffers that take memory only as they are written."""

import contextlib
import math
import mmap
import weakref

import torch

_ALIGNMENT = 128
_REGION_BYTES = 256 << 20
_OWN_REGION_BYTES = 16 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns zeros in a new memory mapping. Raises MemoryError."""
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _map(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the system refused {size >> 20} MiB") from error
    # Every step reads through these buffers, and huge pages save it most TLB misses.
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


class Arena:
    """Allocates buffers end to end, so that small ones share huge pages.

    A large one gets its own mapping. A mapping goes back to the system with its last buffer.
    """

    def __init__(self) -> None:
        self._region: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _OWN_REGION_BYTES:
            return lazy_zeros(shape, dtype)
        region = self._region() if self._region else None
        if region is None or self._used + size > _REGION_BYTES:
            region, self._used = _map(_REGION_BYTES), 0
            self._region = weakref.ref(region)
        buffer = torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=self._used)
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return buffer.view(shape)
