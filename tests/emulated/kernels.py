"""The cpu backend for a processor that this machine is not. `make test-emulated` uses it."""

import atexit
import mmap
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from tests.support.tools import run_or_fail
from warmturn.engine import kernels
from warmturn.engine.kernels.cpu import CpuKernels

# The instruction set, the compiler, and what runs its program.
TARGETS = {
    "aarch64": ("portable", "aarch64-linux-gnu-g++", ["qemu-aarch64"]),
    "avx-vnni": ("avx2", "g++", []),
}
_NATIVE, _MEMORY_BYTES = Path(kernels.__file__).with_name("native"), 1 << 28


@cache
def _runner(target):
    """Returns its process, the memory that both share, and that memory's address there."""
    instruction_set, compiler, emulator = TARGETS[target]
    if not all(map(shutil.which, [compiler, *emulator])):
        raise RuntimeError("install g++, g++-aarch64-linux-gnu and qemu-user")
    sources = [Path(__file__).with_name("runner.cpp"), _NATIVE / f"{instruction_set}.cpp"]
    flags = ["-std=c++17", "-O3", "-fwrapv", "-ffp-contract=off", "-pthread", "-static"]
    flags += [f"-I{_NATIVE}", f"-DISA={instruction_set}", "-w"]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/memory", "w+b") as file:
        run_or_fail(compiler, *flags, *sources, _NATIVE / "thread_pool.cpp", "-o", f"{folder}/run")
        file.truncate(_MEMORY_BYTES)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen([*emulator, f"{folder}/run", file.name], **pipes)
        atexit.register(process.communicate)
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        return process, memory, int(process.stdout.readline(), 16)


class EmulatedKernels(CpuKernels):
    """Copies each call's tensors to the runner, and back."""

    def __init__(self, target, arithmetic):
        super().__init__(1, TARGETS[target][0], arithmetic)
        self._process, self._memory, self._address = _runner(target)

    def _allocate(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def emit(self, operation, *fields):
        self.call(partial(self._run, operation, fields))

    def _run(self, operation, fields):
        copies, moved, end = {}, [], 0
        for field in fields:
            if isinstance(field, torch.Tensor) and field.numel():
                whole = torch.empty(0, dtype=torch.uint8).set_(field.untyped_storage())
                if whole.data_ptr() not in copies:
                    copies[whole.data_ptr()] = end, whole
                    self._memory[end : end + len(whole)] = whole
                    end += -(-len(whole) // 64) * 64
                start = self._address + copies[whole.data_ptr()][0]
                moved.append(start + field.data_ptr() - whole.data_ptr())
            else:
                moved.append(field)
        (part,) = self.record(partial(super().emit, operation, *moved)).parts
        self._process.stdin.write(part.args[1])
        assert self._process.stdout.readline(), f"the runner died in {operation}"
        for start, whole in copies.values():
            whole.copy_(self._memory[start : start + len(whole)])
