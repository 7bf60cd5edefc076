"""Kernels that take one row at a time: embedding, RMS norms, and rope fused with the KV write."""

import torch
import triton
import triton.language as tl

from ....wire.pages import PAGE_TOKENS
from ...spec import QueryScaling
from ..interface import Batch, Factor, HeadNorms, Matrix
from .packed import Packed, dequantize, row_factors
from .tiles import activate, blocks_for, covering, has_rows, warps_for

_PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = 1024
# These start at any row of a micro-batch, so their alignment must not select a compiled variant.
_SLICED = ["rotation", "positions", "tables", "pages"]


def embed(out: torch.Tensor, ids: torch.Tensor, matrix: Matrix, scale: float) -> None:
    if not has_rows(out, ids):
        return
    rows, size = out.shape
    if matrix.format:
        grid = (rows, blocks_for(matrix.format.columns, _BLOCK))
        _embed_quantized[grid](
            out, ids, Packed.of(matrix), matrix.order, float(scale), size, _BLOCK
        )
        return
    block = covering(size)
    _embed[(rows,)](out, ids, matrix.data, float(scale), size, block, num_warps=warps_for(block))


def rms_norm(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    *,
    accumulate: bool = False,
) -> None:
    if not has_rows(out, x):
        return
    rows, size = out.shape
    block = covering(size)
    _norm[(rows,)](out, x, weight, float(eps), accumulate, size, block, num_warps=warps_for(block))


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _embed(
    out: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(ids + row).to(tl.int64)
    values = tl.load(table + token * SIZE + columns, columns < SIZE)
    tl.store(out + row * SIZE + columns, values.to(tl.float32) * scale, columns < SIZE)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _embed_quantized(
    out: tl.tensor,
    ids: tl.tensor,
    table: Packed,
    order: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token, wanted = tl.load(ids + row + tl.arange(0, 1)), tl.full((1,), 1, tl.int1)
    values = dequantize(table, 0, token, wanted, start, BLOCK, tl.float32).reshape(BLOCK)
    values *= row_factors(table, 0, token, wanted, tl.float32)
    columns = start + tl.arange(0, BLOCK)
    real = columns < table.COLUMNS
    if order is not None:
        columns = tl.load(order + columns, real, -1)
        real = columns >= 0
    tl.store(out + row * SIZE + columns, values * scale, real)


@triton.jit
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ACCUMULATE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    weights = tl.load(weight + columns, columns < SIZE, 0.0)
    factor = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    result, target = values * factor * weights, out + row * SIZE + columns
    if ACCUMULATE:
        result += tl.load(target, columns < SIZE).to(tl.float32)
    tl.store(target, result, columns < SIZE)


def multiply(x: torch.Tensor, factors: torch.Tensor, kind: Factor) -> None:
    if has_rows(x):
        strides = (factors.shape[1] if factors.dim() == 2 else 0, int(factors.shape[-1] > 1))
        grid = (len(x), blocks_for(x.shape[1], _BLOCK))
        _multiply_rows[grid](x, factors, kind, x.shape[1], *strides, _BLOCK)


@triton.jit(do_not_specialize_on_alignment=["factors"])
def _multiply_rows(
    x: tl.tensor,
    factors: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, target = columns < WIDTH, x + row * WIDTH + columns
    factor = tl.load(factors + row * ROW_STRIDE + columns * COLUMN_STRIDE, real, 0.0).to(tl.float32)
    if KIND == "sigmoid":
        factor = tl.sigmoid(factor)
    elif KIND != "plain":
        factor = activate(factor, 1.0, KIND)
    tl.store(target, tl.load(target, real).to(tl.float32) * factor, real)


def soft_cap(x: torch.Tensor, cap: float) -> None:
    if has_rows(x):
        _soft_cap[(len(x), blocks_for(x.shape[1], _BLOCK))](x, float(cap), x.shape[1], _BLOCK)


@triton.jit
def _soft_cap(x: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0)
    capped = cap * (2 * tl.sigmoid(2 * values / cap) - 1) + 0 * values
    tl.store(x + row * WIDTH + columns, capped, columns < WIDTH)


def qk_mean_squares(
    out: torch.Tensor, qkv: torch.Tensor, queries: int, keys: int, share: float
) -> None:
    if has_rows(out, qkv):
        sizes = (qkv.shape[1], queries, keys, covering(max(queries, keys)))
        grid = (len(qkv), 2 if keys else 1)
        _mean_squares[grid](out, qkv, float(share), *sizes, num_warps=warps_for(queries))


def qk_norm(
    qkv: torch.Tensor, mean_squares: torch.Tensor, queries: int, weight: torch.Tensor, eps: float
) -> None:
    if has_rows(qkv, mean_squares):
        sizes = (qkv.shape[1], queries, len(weight), _BLOCK)
        grid = (len(qkv), blocks_for(len(weight), _BLOCK))
        _qk_norm[grid](qkv, mean_squares, weight, float(eps), *sizes)


def scale_queries(
    qkv: torch.Tensor, positions: torch.Tensor, queries: int, scaling: QueryScaling
) -> None:
    if has_rows(qkv, positions):
        constants = (scaling.period, qkv.shape[1], queries, _BLOCK)
        grid = (len(qkv), blocks_for(queries, _BLOCK))
        _scale_queries[grid](qkv, positions, float(scaling.beta), *constants)


@triton.jit(do_not_specialize_on_alignment=["out"])
def _mean_squares(
    out: tl.tensor,
    qkv: tl.tensor,
    share: tl.tensor,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, part, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    size = QUERIES + part * (KEYS - QUERIES)
    values = tl.load(qkv + row * WIDTH + part * QUERIES + columns, columns < size, 0.0)
    values = values.to(tl.float32)
    tl.store(out + 2 * row + part, tl.sum(values * values) / size * share)


@triton.jit(do_not_specialize_on_alignment=["mean_squares"])
def _qk_norm(
    qkv: tl.tensor,
    mean_squares: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, source = columns < SIZE, qkv + row * WIDTH + columns
    squares = tl.load(mean_squares + 2 * row + (columns >= QUERIES).to(tl.int32))
    factors = tl.rsqrt(squares + eps) * tl.load(weight + columns, real)
    tl.store(source, tl.load(source, real).to(tl.float32) * factors, real)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _scale_queries(
    qkv: tl.tensor,
    positions: tl.tensor,
    beta: tl.tensor,
    PERIOD: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, source = columns < QUERIES, qkv + row * WIDTH + columns
    periods = tl.maximum(tl.load(positions + row), 0) // PERIOD
    factor = 1 + beta * tl.log(1 + periods.to(tl.float32))
    tl.store(source, tl.load(source, real).to(tl.float32) * factor, real)


def rope_and_cache(
    qkv: torch.Tensor,
    batch: Batch,
    layer: int | None,
    norms: HeadNorms | None,
    eps: float,
) -> None:
    if not has_rows(qkv, batch.rotation, batch.positions, batch.tables):
        return
    kv_heads, _, dim = batch.cache.shape[3:]
    kv_heads *= layer is not None
    heads = qkv.shape[1] // dim - 2 * kv_heads
    # Otherwise so many queries would not fit the registers.
    halves = 2 if heads * dim > 8192 and heads % 2 == 0 else 1
    _rotate_and_store[(len(qkv), halves + 2 * bool(kv_heads))](
        qkv,
        *(norms or (None,) * 3),
        float(eps),
        *_paging(batch, layer or 0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        QUERY_PARTS=halves,
        BLOCK_HEADS=covering(heads // halves),
        ROTARY=batch.rotation.shape[1],
        BLOCK_KV_HEADS=covering(kv_heads),
        BLOCK_DIM=covering(dim),
        num_warps=warps_for(heads * dim // 4),
    )


def store_latent(
    latents: torch.Tensor,
    rotary_queries: torch.Tensor,
    batch: Batch,
    layer: int,
    norm: torch.Tensor,
    eps: float,
) -> None:
    if not has_rows(latents, rotary_queries, batch.rotation, batch.positions, batch.tables):
        return
    dim = batch.rotation.shape[1]
    heads = rotary_queries.shape[1] // dim
    _store_latent[(len(latents), 2)](
        latents,
        rotary_queries,
        norm,
        float(eps),
        *_paging(batch, layer),
        HEADS=heads,
        RANK=len(norm),
        DIM=dim,
        BLOCK_HEADS=covering(heads),
        BLOCK_RANK=covering(len(norm)),
        BLOCK_DIM=covering(dim),
    )


def _paging(batch: Batch, layer: int) -> tuple[torch.Tensor | int | float, ...]:
    cache, limit = batch.cache, torch.finfo(batch.cache.dtype).max
    if cache.dtype == torch.float8_e4m3fn:
        cache = cache.view(torch.uint8)
    stored = (cache[0, layer], cache.stride(0), limit)
    return batch.rotation, batch.positions, batch.tables, batch.pages, *stored


@triton.jit(do_not_specialize_on_alignment=_SLICED)
def _rotate_and_store(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    LIMIT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    QUERY_PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A row has programs for its queries, up to part 0, and then for its keys and its values."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1) + 1 - QUERY_PARTS
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM
    rotation += row * ROTARY
    position = tl.load(positions + row)
    if part <= 0:
        own = qkv + tl.program_id(1) * (HEADS // QUERY_PARTS * DIM)
        _rotate(
            own,
            rotation,
            query_norm,
            eps,
            HEADS // QUERY_PARTS,
            DIM,
            ROTARY,
            BLOCK_HEADS,
            BLOCK_DIM,
        )
    elif position >= 0:
        heads, columns = tl.arange(0, BLOCK_KV_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
        real = (heads < KV_HEADS) & (columns < DIM)
        source = qkv + (HEADS + (part - 1) * KV_HEADS) * DIM
        if part == 1:
            values = _rotate(
                source, rotation, key_norm, eps, KV_HEADS, DIM, ROTARY, BLOCK_KV_HEADS, BLOCK_DIM
            )
        else:
            values = tl.load(source + heads * DIM + columns, real, 0.0).to(tl.float32)
            if value_norm is not None:
                values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
                values *= tl.load(value_norm + columns, columns < DIM, 0.0)
        page = tl.load(pages + tl.load(tables + row) + position // _PAGE).to(tl.int64)
        slots = ((part - 1) * KV_HEADS + heads) * _PAGE + position % _PAGE
        target = cache + page * page_stride + slots * DIM + columns
        _store(target, values, real, LIMIT)


@triton.jit(do_not_specialize_on_alignment=_SLICED)
def _store_latent(
    latents: tl.tensor,
    queries: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    LIMIT: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A row has two programs: for its queries, and for its latent."""
    row = tl.program_id(0).to(tl.int64)
    rotation += row * DIM
    position = tl.load(positions + row)
    if tl.program_id(1) == 0:
        own = queries + row * HEADS * DIM
        _rotate(own, rotation, None, eps, HEADS, DIM, DIM, BLOCK_HEADS, BLOCK_DIM)
    elif position >= 0:
        source = latents + row * (RANK + DIM)
        page = tl.load(pages + tl.load(tables + row) + position // _PAGE).to(tl.int64)
        target = cache + page * page_stride + position % _PAGE * (RANK + DIM)
        columns = tl.arange(0, BLOCK_RANK)
        values = tl.load(source + columns, columns < RANK, 0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values) / RANK + eps)
        values *= tl.load(norm + columns, columns < RANK, 0.0)
        _store(target + columns, values, columns < RANK, LIMIT)
        key = _rotate(source + RANK, rotation, None, eps, 1, DIM, DIM, 1, BLOCK_DIM)
        rest = tl.arange(0, BLOCK_DIM)[None, :]
        _store(target + RANK + rest, key, rest < DIM, LIMIT)


@triton.jit
def _rotate(
    start: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Norm heads and rotate their first values, in place. Returns them before they are rounded."""
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    half: tl.constexpr = ROTARY // 2
    real, turns, source = (heads < HEADS) & (columns < DIM), columns < ROTARY, start + heads * DIM
    others = (columns + half) % ROTARY  # the value that each one is rotated with
    values = tl.load(source + columns, real, 0.0).to(tl.float32)
    partners = tl.load(source + others, real & turns, 0.0).to(tl.float32)
    if norm is not None:
        factors = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
        values *= factors * tl.load(norm + columns, columns < DIM, 0.0)
        partners *= factors * tl.load(norm + others, turns, 0.0)
    cosines = tl.load(rotation + columns % half, turns, 1.0)
    sines = tl.load(rotation + half + columns % half, turns, 0.0)
    values = values * cosines + partners * tl.where(columns < half, -sines, sines)
    # Other threads read the value that one writes.
    tl.debug_barrier()
    tl.store(source + columns, values, real)
    return values


@triton.jit
def _store(target: tl.tensor, values: tl.tensor, real: tl.tensor, LIMIT: tl.constexpr) -> None:
    """Store in the cache's type. Large values saturate, and NaN stays NaN."""
    values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
    if target.dtype.element_ty == tl.uint8:
        values = _fp8_bits(values)
    tl.store(target, values.to(target.dtype.element_ty), real)


@triton.jit
def _fp8_bits(values: tl.tensor) -> tl.tensor:
    """Returns the bits of the nearest e4m3, ties to even.

    Triton's own cast needs sm_89, and rounds wrongly in the interpreter.
    """
    sizes = tl.abs(values)
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2 ** 14 is that of a subnormal, so the sum does the rounding.
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(sizes < 1 / 64, subnormal, tl.where(sizes == sizes, normal, 0x7F))
    return codes | (values.to(tl.int32, bitcast=True) >> 24 & 0x80)
