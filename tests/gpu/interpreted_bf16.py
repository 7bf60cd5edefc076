"""Gives Triton's interpreter bf16 arithmetic. By itself it computes on the bits, as integers."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def install(monkeypatch):
    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    dot = InterpreterBuilder.create_dot

    def cast_impl(self, source, target):
        if target.scalar == tl.bfloat16:
            return _rounded(_widened(source).data)
        return cast(self, _widened(source), target)

    def binary_op(self, left, right, operation):
        result = binary(self, _widened(left), _widened(right), operation)
        return _rounded(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, left, right, *others):
        return dot(self, _widened(left), _widened(right), *others)

    def get_bf16(self, value):
        return _rounded([value])

    for method in (cast_impl, binary_op, create_dot, get_bf16):
        monkeypatch.setattr(InterpreterBuilder, method.__name__, method, raising=False)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    halves = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(halves.view(torch.uint16).numpy(), tl.bfloat16)
