"""The cpu backend: encodes kernel calls as the structs of native/operations.h, for C++ to run."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from ...common.errors import StartupError
from ...wire.pages import PAGE_TOKENS
from ..memory import Arena
from ..quantization.weight import Weight
from ..spec import (
    ExpertRouting,
    GatedDeltaSpec,
    QueryScaling,
    RecurrentSpec,
)
from . import _native, panels
from .arithmetic import Arithmetic
from .interface import (
    Batch,
    CoreTable,
    ExpertWeights,
    Factor,
    HeadNorms,
    KernelConfig,
    Kernels,
    Matrix,
    Program,
)

_OPERATIONS = {name: number for number, name in enumerate(_native.operations())}
_TYPES = {  # `Type` in native/operations.h
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 3,
    torch.int16: 4,
    torch.int8: 5,
}
_CODES = {"fp8": 3, "int8": 5, "int4": 6, "fp4": 7}  # the same, by `QuantFormat.code`
_GATES = {"silu": 1, "gelu_tanh": 2, "clamped_swiglu": 3, "relu2": 4}  # `Gate` in operations.h
_FACTORS = {"plain": 0, "sigmoid": 1, "silu": 2, "gelu_tanh": 3}  # `Factor` in operations.h
_VNNI = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}  # by instruction set

_Field = torch.Tensor | int | float | None


@dataclass
class _Recording:
    """A program: runs of encoded kernel calls, and the functions given to `call` between them."""

    calls: list[bytes] = field(default_factory=list)  # encoded, and not yet in `parts`
    parts: list[Callable[[], object]] = field(default_factory=list)
    # The calls hold bare addresses, so their memory must live as long as they do.
    storages: dict[int, torch.UntypedStorage] = field(default_factory=dict)

    def __call__(self) -> None:
        for part in self.parts:
            part()


def choose_arithmetic(config: KernelConfig) -> Arithmetic:
    """Returns that of `--compute-dtype` on this processor. Raises StartupError."""
    name, features = _native.instruction_sets()[0][0], _native.features()
    has_bf16 = name == "avx512" and "avx512_bf16" in features
    if config.compute_dtype == "float32":
        return Arithmetic(integers=torch.int16 if config.rounding == "int8" else torch.float32)
    if config.compute_dtype == "bfloat16":
        if not has_bf16:
            raise StartupError("--compute-dtype bfloat16 needs AVX-512 BF16, which this CPU lacks")
        return Arithmetic(True, torch.int16)
    # Intel's cores issue bf16 dot products too seldom to beat their fp32 multiply-adds.
    faster = has_bf16 and "amd" in features and config.dtype != torch.float32
    return Arithmetic(faster, torch.int8 if _VNNI.get(name) in features else torch.int16)


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(
        self,
        threads: int,
        instruction_set: str | None = None,
        arithmetic: Arithmetic = Kernels.arithmetic,
    ) -> None:
        """`arithmetic` must be one that `choose_arithmetic` gives for the instruction set."""
        usable = dict(_native.instruction_sets())
        self._instruction_set = instruction_set or next(iter(usable))
        self.lanes, self.arithmetic = usable[self._instruction_set], arithmetic
        self.weight_layout = f"panels-{self.lanes}-{arithmetic}"
        self._arena = Arena()
        self._recording: _Recording | None = None
        extensions = " bf16" * arithmetic.bfloat16 + " vnni" * arithmetic.vnni
        self.description = f"cpu backend ({self._instruction_set}{extensions}), {threads} threads"
        _native.set_threads(threads)
        # torch only holds the buffers here. Its threads would compete with the kernels for cores.
        torch.set_num_threads(1)

    def share_cores(self, table: CoreTable) -> None:
        _native.share_cores(table.file, table.slot, table.cores)

    def _lay_out(self, weight: Weight, gated: bool) -> dict[str, torch.Tensor]:
        form = None if isinstance(weight, torch.Tensor) else weight.format
        dtype = weight.dtype if isinstance(weight, torch.Tensor) else torch.uint8
        return panels.lay_out(weight, gated, self.lanes, self.arithmetic.row_type(dtype, form))

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._arena.zeros(shape, dtype)

    def record(self, calls: Callable[[], None]) -> Program:
        self._recording = recording = _Recording()
        try:
            calls()
            self._end_part()
        finally:
            self._recording = None
        return recording

    def call(self, function: Callable[[], object]) -> None:
        self._end_part().parts.append(function)

    def embed(self, out: torch.Tensor, ids: torch.Tensor, matrix: Matrix, scale: float) -> None:
        self.emit("embed", out, ids, len(ids), *self._matrix(matrix), float(scale))

    def rms_norm(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        *,
        accumulate: bool = False,
    ) -> None:
        self.emit("rms_norm", out, x, weight, *x.shape, float(eps), accumulate)

    def linear(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        rows = x.shape[0]
        self.emit(
            "linear", out, x, rows, *self._matrix(matrix), matrix.bias, float(scale), accumulate
        )

    def multiply(self, x: torch.Tensor, factors: torch.Tensor, kind: Factor) -> None:
        strides = (factors.shape[1] if factors.dim() == 2 else 0, factors.shape[-1] > 1)
        self.emit("multiply_rows", x, factors, *x.shape, *strides, _FACTORS[kind])

    def soft_cap(self, x: torch.Tensor, cap: float) -> None:
        self.emit("soft_cap", x, x.numel(), float(cap))

    def qk_mean_squares(
        self, out: torch.Tensor, qkv: torch.Tensor, queries: int, keys: int, share: float
    ) -> None:
        self.emit("qk_mean_squares", out, qkv, *qkv.shape, queries, keys, float(share))

    def qk_norm(
        self,
        qkv: torch.Tensor,
        mean_squares: torch.Tensor,
        queries: int,
        weight: torch.Tensor,
        eps: float,
    ) -> None:
        sizes = (*qkv.shape, queries, len(weight) - queries)
        self.emit("qk_norm", qkv, mean_squares, weight, *sizes, float(eps))

    def scale_queries(
        self, qkv: torch.Tensor, positions: torch.Tensor, queries: int, scaling: QueryScaling
    ) -> None:
        sizes = (*qkv.shape, queries, scaling.period)
        self.emit("scale_queries", qkv, positions, *sizes, float(scaling.beta))

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        batch: Batch,
        layer: int | None,
        norms: HeadNorms | None,
        eps: float,
    ) -> None:
        stored = 0 if layer is None else batch.cache.shape[2]
        sizes = (qkv.shape[1] // _head_dim(batch) - 2 * stored, stored, batch.rotation.shape[1])
        rest = (*(norms or (None,) * 3), float(eps), *self._paging(batch, layer or 0))
        self.emit("rope_and_cache", qkv, *sizes, batch.rotation, *rest)

    def paged_attention(
        self,
        out: torch.Tensor,
        qkv: torch.Tensor,
        batch: Batch,
        layer: int,
        scale: float,
        *,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.emit(
            "paged_attention",
            out,
            qkv,
            qkv.shape[1],
            out.shape[1] // _head_dim(batch),
            float(scale),
            window,
            sinks,
            self._attention_type(batch, _head_dim(batch)),
            *self._paging(batch, layer),
        )

    def linear_by_head(self, out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> None:
        self.emit("linear_by_head", out, x, len(x), len(matrix.data), *self._matrix(matrix))

    def store_latent(
        self,
        latents: torch.Tensor,
        rotary_queries: torch.Tensor,
        batch: Batch,
        layer: int,
        norm: torch.Tensor,
        eps: float,
    ) -> None:
        sizes = (rotary_queries.shape[1] // batch.rotation.shape[1], len(norm))
        rest = (batch.rotation, norm, float(eps), *self._paging(batch, layer))
        self.emit("store_latent", latents, rotary_queries, *sizes, *rest)

    def mla_attention(
        self,
        queries: torch.Tensor,
        rotary_queries: torch.Tensor,
        batch: Batch,
        layer: int,
        scale: float,
    ) -> None:
        heads = rotary_queries.shape[1] // batch.rotation.shape[1]
        sizes = (queries.shape[1], heads, float(scale))
        row_type = self._attention_type(batch, batch.cache.shape[3])
        attend = (queries, queries, *sizes, None, None, row_type, *self._paging(batch, layer))
        self.emit("mla_attention", *attend, rotary_queries, queries.shape[1] // heads)

    def causal_conv(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        batch: Batch,
        layer: int,
        spec: RecurrentSpec,
        weights: torch.Tensor,
    ) -> None:
        sizes = (spec.qkv_size, spec.conv_size)
        self.emit("causal_conv", out, x, weights, *sizes, *_states(batch, layer, spec))

    def scan(
        self,
        out: torch.Tensor,
        qkv: torch.Tensor,
        gates: torch.Tensor,
        batch: Batch,
        layer: int,
        spec: RecurrentSpec,
        heads: torch.Tensor,
    ) -> None:
        sizes = (spec.num_key_heads, spec.num_heads, spec.key_dim, spec.value_dim)
        is_delta = isinstance(spec, GatedDeltaSpec)
        self.emit("scan", out, qkv, gates, heads, is_delta, *sizes, *_states(batch, layer, spec))

    def route(
        self,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        logits: torch.Tensor,
        routing: ExpertRouting,
        bias: torch.Tensor | None,
        scales: torch.Tensor | None = None,
    ) -> None:
        sizes = (*logits.shape, topk_ids.shape[1])
        options = (routing.renormalize, routing.groups, routing.top_groups, float(routing.scale))
        self.emit("route", topk_ids, topk_weights, logits, bias, scales, *sizes, *options)

    def experts(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_weights: ExpertWeights,
        scale: float,
    ) -> None:
        sizes = (x.shape[0], expert_weights.down.data.shape[0], topk_ids.shape[1])
        gate_up, down = expert_weights.gate_up, expert_weights.down
        matrices = (*self._matrix(gate_up), *self._matrix(down), gate_up.bias, down.bias)
        routing = (topk_ids, topk_weights, expert_weights.expert_map)
        self.emit("experts", out, x, *routing, *sizes, *matrices, float(scale))

    def sample(
        self,
        tokens: torch.Tensor,
        logits: torch.Tensor,
        params: torch.Tensor,
        quantiles: torch.Tensor,
    ) -> None:
        self.emit("sample", tokens, logits, params, quantiles, *logits.shape)

    def _matrix(self, matrix: Matrix) -> tuple[_Field, ...]:
        """Returns the fields of the C++ `Matrix`."""
        form, scales = matrix.format, matrix.scales
        # Only pairs of bf16 are laid out as int32.
        dtype = torch.bfloat16 if matrix.data.dtype == torch.int32 else matrix.data.dtype
        return (
            matrix.data,
            _CODES[form.code] if form else _TYPES[dtype],
            _TYPES[self.arithmetic.row_type(dtype, form)],
            self.arithmetic.vnni,
            *(matrix.outputs, matrix.inputs, _GATES[matrix.gate] if matrix.gate else 0),
            *((form.columns, form.group) if form else (matrix.inputs, 0)),
            *(scales, 0 if scales is None else _TYPES[scales.dtype]),
            *(matrix.zeros, matrix.row_scales, matrix.order),
        )

    def _attention_type(self, batch: Batch, head_dim: int) -> int:
        narrow = self.arithmetic.bfloat16 and batch.cache.dtype == torch.float16
        return _TYPES[torch.bfloat16 if narrow and head_dim % 2 == 0 else torch.float32]

    @staticmethod
    def _paging(batch: Batch, layer: int) -> tuple[_Field, ...]:
        """Returns the fields of the C++ `Cache` and `Batch`."""
        cache, rows = batch.cache, len(batch.positions)
        heads = (cache.shape[2], _head_dim(batch)) if cache.dim() == 5 else (1, cache.shape[3])
        return (
            *(cache[0, layer], _TYPES[cache.dtype], batch.page_bytes, *heads),
            *(rows, batch.positions, batch.tables, batch.pages),
        )

    def _current(self) -> _Recording:
        if self._recording is None:
            raise RuntimeError("kernels can only be called while recording")
        return self._recording

    def _end_part(self) -> _Recording:
        recording = self._current()
        if code := b"".join(recording.calls):
            recording.parts.append(partial(_native.run, self._instruction_set, code))
            recording.calls.clear()
        return recording

    def emit(self, operation: str, *fields: _Field) -> None:
        """Add a call to the program being recorded. `fields` are those of its C++ struct."""
        recording = self._current()
        values: list[int | float] = []
        for value in fields:
            if isinstance(value, torch.Tensor):
                if not value.is_contiguous():
                    raise ValueError(f"{operation} needs contiguous tensors")
                address = value.data_ptr()
                if address not in recording.storages:
                    recording.storages[address] = value.untyped_storage()
                values.append(address)
            else:
                values.append(0 if value is None else value)
        codes = "".join("d" if isinstance(value, float) else "q" for value in values)
        header = (_OPERATIONS[operation], 8 * len(values))
        recording.calls.append(struct.pack(f"=qq{codes}", *header, *values))


def _states(batch: Batch, layer: int, spec: RecurrentSpec) -> tuple[_Field, ...]:
    """Returns the fields of the C++ `States` and `Batch`."""
    assert batch.states is not None
    layout, states = spec.layout, batch.states
    return (
        *(batch.cache, batch.page_bytes, layout.page_floats(batch.page_bytes)),
        *(layer * layout.size + start for start in (0, *layout[:4])),
        *(states.pages.shape[1], *states),
        *(len(batch.positions), batch.positions, batch.tables, batch.pages),
    )


def _head_dim(batch: Batch) -> int:
    return batch.cache.shape[4] // PAGE_TOKENS
