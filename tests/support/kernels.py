"""Runs the cpu backend's kernels beside the reference's."""

import os

import torch

from tests.emulated.kernels import EmulatedKernels
from warmturn.engine.kernels import _native
from warmturn.engine.kernels.cpu import CpuKernels
from warmturn.engine.kernels.interface import Batch
from warmturn.engine.kernels.reference import ReferenceKernels

EMULATED = os.environ.get("EMULATE")  # one of tests/emulated's targets, in place of this machine's
INSTRUCTION_SETS = [EMULATED] if EMULATED else [name for name, _ in _native.instruction_sets()]


def cpu_kernels(instruction_set, arithmetic):
    torch.manual_seed(0)
    if EMULATED:
        return EmulatedKernels(EMULATED, arithmetic)
    return CpuKernels(3, instruction_set, arithmetic)


def compare(cpu, compute, tolerance=2e-5):
    expected, actual = compute(ReferenceKernels(1, arithmetic=cpu.arithmetic)), compute(cpu)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def run(kernels, name, *arguments, **options):
    kernels.record(lambda: getattr(kernels, name)(*arguments, **options))()


def assert_rows_are_independent(cpu, matrix):
    x, whole = torch.randn(40, matrix.inputs), torch.empty(40, matrix.outputs)
    run(cpu, "linear", whole, x, matrix)
    for rows in range(1, 27):
        _native.set_threads(1 + rows % 5)
        part = torch.empty(rows, matrix.outputs)
        run(cpu, "linear", part, x[-rows:], matrix)
        assert torch.equal(part, whole[-rows:])


def make_batch(spans, tables, cache, angles):
    """spans: the (start, end) positions of each sequence in this step."""
    positions = torch.cat([torch.arange(*span) for span in spans]).int()
    starts = [index * tables.shape[1] for index, span in enumerate(spans) for _ in range(*span)]
    turned = positions[:, None] * angles
    rotation = torch.cat((turned.cos(), turned.sin()), dim=1)
    return Batch(
        positions, positions, torch.tensor(starts).int(), tables.flatten(), rotation, cache
    )
