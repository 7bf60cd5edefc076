"""Carries small arrays to the device and back, through one pinned buffer, without waiting."""

from typing import Any

import torch
from numpy.typing import NDArray

from .device import Device

_FIRST_BYTES = 4 << 20
_ALIGNMENT = 64


class Pinned:
    """Each array gets its own part of the buffer, until `reuse`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffer, self._used = device.pinned(_FIRST_BYTES), 0

    def reuse(self) -> None:
        """Every copy must have ended, and all that was fetched must have been read."""
        self._used = 0

    def send(self, values: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
        host = self._take(values.shape, dtype)
        host.numpy()[...] = values
        sent = torch.empty(values.shape, dtype=dtype, device=self._device.place)
        return sent.copy_(host, non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> NDArray[Any]:
        """It has the values once the current stream has got this far."""
        host = self._take(tuple(tensor.shape), tensor.dtype)
        host.copy_(tensor, non_blocking=True)
        return host.numpy()

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if self._used + size > len(self._buffer):
            # torch keeps the old one from reuse until the copies that were queued have ended.
            self._buffer, self._used = self._device.pinned(2 * (self._used + size)), 0
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._buffer[start : start + size].view(dtype).view(shape)
