"""Makes `--device cuda` mean a simulated device, over the CPU's kernels."""

from dataclasses import replace

import torch

from tests.simulated.device import SimulatedDevice
from tests.simulated.kernels import SimulatedKernels
from warmturn.worker import gpus, hardware, loading

_load_kernels = loading.load_kernels


def install(patch=setattr, **settings):
    """`patch` may be monkeypatch's. Returns the list that each engine's device is added to."""
    devices = []

    def open_device():
        devices.append(SimulatedDevice(**settings))
        return devices[-1]

    def load_kernels(backend, threads, duty):
        kernels = _load_kernels(backend, threads, replace(duty, device=torch.device("cpu")))
        simulated = duty.device == SimulatedDevice.place
        return SimulatedKernels(devices[-1], kernels) if simulated else kernels

    patch(hardware, "Device", open_device)
    patch(loading, "load_kernels", load_kernels)
    patch(gpus, "visible", lambda: ["0"])
    return devices
