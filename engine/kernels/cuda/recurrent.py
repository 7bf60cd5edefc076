"""The kernels of recurrent layers. `native/recurrent.h` explains the scan's chunked form.

Neither needs a plan. Every row gets a program, and in the scan the first row's takes its whole
sequence, with its part of the state in registers, while the others end at once.

A key's values are cut into slices, as a first dimension, so that each warp multiplies one slice.
With whole keys, every warp would need more registers than it has.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ....wire.pages import PAGE_TOKENS
from ...spec import GatedDeltaSpec, RecurrentSpec
from ..interface import Batch
from .tiles import ALL_REGISTERS, LEAST_SIDE, blocks_for, covering, has_rows

_PAGE = tl.constexpr(PAGE_TOKENS)
_CONV_BLOCK = 512
_SLICE = tl.constexpr(LEAST_SIDE)
# These start at any row of a micro-batch, so their alignment must not select a compiled variant.
_SLICED = ["positions", "tables", "owns", "previous", "gates"]


def causal_conv(
    out: torch.Tensor,
    x: torch.Tensor,
    batch: Batch,
    layer: int,
    spec: RecurrentSpec,
    weights: torch.Tensor,
) -> None:
    if has_rows(out, x, batch.positions, batch.tables):
        _causal_conv[(len(x), blocks_for(spec.qkv_size, _CONV_BLOCK))](
            out,
            x,
            weights,
            **_blocks(batch, layer, spec),
            INPUTS=spec.layout.inputs,
            WIDTH=spec.qkv_size,
            SIZE=spec.conv_size,
            BLOCK=_CONV_BLOCK,
        )


def scan(
    out: torch.Tensor,
    qkv: torch.Tensor,
    gates: torch.Tensor,
    batch: Batch,
    layer: int,
    spec: RecurrentSpec,
    heads: torch.Tensor,
) -> None:
    if has_rows(out, qkv, gates, batch.positions, batch.tables):
        is_delta = isinstance(spec, GatedDeltaSpec)
        width = 16 if is_delta else 32  # as many of a head's values as fit the registers
        _scan[(len(qkv), spec.num_heads, blocks_for(spec.value_dim, width))](
            out,
            qkv,
            gates,
            heads,
            len(qkv),
            **_blocks(batch, layer, spec),
            KEYS=spec.layout.keys,
            UPDATES=spec.layout.updates,
            DECAYS=spec.layout.decays,
            IS_DELTA=is_delta,
            KEY_HEADS=spec.num_key_heads,
            HEADS=spec.num_heads,
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            SLICES=covering(blocks_for(spec.key_dim, LEAST_SIDE)),
            BLOCK_V=width,
            num_warps=8,
            maxnreg=ALL_REGISTERS,
        )


def _blocks(batch: Batch, layer: int, spec: RecurrentSpec) -> dict[str, Any]:
    """The arguments with which a kernel finds its layer in each row's blocks."""
    assert batch.states is not None
    return {
        "cache": batch.cache.flatten(1).view(torch.float32),
        "pages": batch.states.pages,
        "owns": batch.states.own,
        "previous": batch.states.previous,
        "positions": batch.positions,
        "tables": batch.tables,
        "start": layer * spec.layout.size,
        "BLOCK_PAGES": batch.states.pages.shape[1],
        "USED": spec.layout.page_floats(batch.page_bytes),
        "STRIDE": batch.page_bytes // 4,
    }


@triton.jit
def _find(
    cache: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    USED: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the `wanted` places in the block that has these pages."""
    page = tl.load(pages + places // USED, wanted, 0)
    return cache + page.to(tl.int64) * STRIDE + places % USED


@triton.jit
def _read(
    cache: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    USED: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    return tl.load(_find(cache, pages, places, wanted, USED, STRIDE), wanted, 0.0)


@triton.jit(do_not_specialize=["start"], do_not_specialize_on_alignment=_SLICED[:4])
def _causal_conv(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    owns: tl.tensor,
    previous: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    start: tl.tensor,
    BLOCK_PAGES: tl.constexpr,
    USED: tl.constexpr,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, table, real = tl.load(positions + row), tl.load(tables + row), columns < WIDTH
    if position >= 0:
        first = row  # the earliest row of this batch that this one sees
        for _ in tl.static_range(SIZE - 1):
            first -= (tl.load(tables + first - 1, first > 0, -1) == table).to(tl.int32)
        own, source, slot = tl.load(owns + row), tl.load(previous + first), position % _PAGE
        logged = tl.where(source == tl.load(owns + first), (position - row + first) % _PAGE, _PAGE)
        places = start + INPUTS + columns
        total = tl.load(weights + SIZE * WIDTH + columns, real, 0.0)
        for tap in tl.static_range(SIZE):
            earlier = row - (SIZE - 1 - tap)
            values = tl.load(
                x + earlier.to(tl.int64) * WIDTH + columns, real & (earlier >= first), 0.0
            )
            stored, is_stored = places + (logged + row - first + tap) * WIDTH, earlier < first
            wanted = real & is_stored & (source >= 0)
            values = values.to(tl.float32)
            values += _read(cache, pages + source * BLOCK_PAGES, stored, wanted, USED, STRIDE)
            total += values * tl.load(weights + tap * WIDTH + columns, real, 0.0)
            kept, wanted = places + (slot + tap) * WIDTH, real & (own >= 0)
            if tap < SIZE - 1:
                wanted &= slot == 0
            tl.store(
                _find(cache, pages + own * BLOCK_PAGES, kept, wanted, USED, STRIDE), values, wanted
            )
        tl.store(out + row.to(tl.int64) * WIDTH + columns, total * tl.sigmoid(total), real)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _whole(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """The product over all slices."""
    return tl.sum(_dot(left, right), 0)


@triton.jit
def _turn_page(
    state: tl.tensor, keys: tl.tensor, updates: tl.tensor, decays: tl.tensor
) -> tl.tensor:
    """Returns the state after a full log."""
    last = tl.sum(tl.where(tl.arange(0, _PAGE) == _PAGE - 1, decays, 0.0))
    left = updates * tl.exp(last - decays)[:, None]
    each = tl.broadcast_to(left[None], (keys.shape[0], _PAGE, updates.shape[1]))
    return state * tl.exp(last) + _dot(tl.trans(keys, 0, 2, 1), each)


@triton.jit
def _unit(vectors: tl.tensor) -> tl.tensor:
    return vectors * tl.rsqrt(tl.sum(tl.sum(vectors * vectors, 2), 0) + 1e-6)[None, :, None]


@triton.jit(do_not_specialize=["count", "start"], do_not_specialize_on_alignment=_SLICED)
def _scan(
    out: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    by_head: tl.tensor,
    count: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    owns: tl.tensor,
    previous: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    start: tl.tensor,
    BLOCK_PAGES: tl.constexpr,
    USED: tl.constexpr,
    STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    UPDATES: tl.constexpr,
    DECAYS: tl.constexpr,
    IS_DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, table = tl.load(positions + row), tl.load(tables + row)
    if (position < 0) | (tl.load(tables + row - 1, row > 0, -1) == table):
        return
    key_head, slots = head // (HEADS // KEY_HEADS), tl.arange(0, _PAGE)
    down = tl.arange(0, SLICES)[:, None] * _SLICE + tl.arange(0, _SLICE)[None, :]
    across = part * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = (down < KEY_DIM)[:, None, :], (across < VALUE_DIM)[None, :]
    # A row of the state is in one page, and so is found once.
    state_rows = start + (head * KEY_DIM + down) * VALUE_DIM
    key_places = (start + KEYS + (slots * KEY_HEADS + key_head) * KEY_DIM)[None, :, None]
    key_places += down[:, None, :]
    update_places = start + UPDATES + (head * _PAGE + slots[:, None]) * VALUE_DIM + across[None, :]
    decay_places = start + DECAYS + head * _PAGE + slots
    rate, bias = tl.load(by_head + head), tl.load(by_head + HEADS + head)
    skip = tl.load(by_head + 2 * HEADS + head)

    slot, source = position % _PAGE, tl.load(previous + row)
    logged = tl.where(source == tl.load(owns + row), slot, _PAGE)
    block, old = pages + source * BLOCK_PAGES, (slots < logged) & (source >= 0)
    wanted = (down < KEY_DIM) & (source >= 0)
    lines = _find(cache, block, state_rows, wanted, USED, STRIDE)
    state = tl.load(lines[:, :, None] + across, wanted[:, :, None] & in_value, 0.0)
    keys = _read(cache, block, key_places, old[:, None] & in_key, USED, STRIDE)
    updates = _read(cache, block, update_places, old[:, None] & in_value, USED, STRIDE)
    decays = _read(cache, block, decay_places, old, USED, STRIDE)

    first, is_full, is_more = row - slot, logged == _PAGE, row >= 0  # `first` is slot 0's row
    while is_more:
        own = tl.load(owns + first + slot)
        block = pages + own * BLOCK_PAGES
        if is_full:
            state = _turn_page(state, keys, updates, decays)
            wanted = (down < KEY_DIM) & (own >= 0)
            lines = _find(cache, block, state_rows, wanted, USED, STRIDE)
            tl.store(lines[:, :, None] + across, state, wanted[:, :, None] & in_value)
        rows, old = first + slots, slots < slot
        new = (slots >= slot) & (rows < count)
        new &= (tl.load(tables + rows, new, -1) == table) & (
            tl.load(positions + rows, new, -1) >= 0
        )
        inputs = qkv + rows.to(tl.int64)[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        pairs = inputs[None] + key_head * KEY_DIM + down[:, None, :]
        queries = tl.load(pairs, new[:, None] & in_key, 0.0).to(tl.float32)
        fresh = tl.load(pairs + KEY_HEADS * KEY_DIM, new[:, None] & in_key, 0.0).to(tl.float32)
        columns = head * VALUE_DIM + across[None, :]
        values = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + columns, new[:, None] & in_value, 0.0)
        values = values.to(tl.float32)
        if IS_DELTA:
            queries, fresh = _unit(queries) * KEY_DIM**-0.5, _unit(fresh)
        keys = tl.where(old[:, None], keys, fresh)

        own_gates = gates + rows * (2 * HEADS if IS_DELTA else HEADS) + head
        steps = _softplus(tl.load(own_gates, new, 0.0) + bias)
        logs = tl.where(new, rate * steps, tl.where(slots == slot - 1, decays, 0.0))
        decays = tl.where(old, decays, tl.cumsum(logs, 0))
        weights = tl.exp(tl.minimum(decays[:, None] - decays[None, :], 0.0))
        weights = tl.where(slots[:, None] >= slots[None, :], weights, 0.0)
        left = tl.exp(decays)[:, None]  # of the state before the page
        if IS_DELTA:
            beta = tl.where(new, tl.sigmoid(tl.load(own_gates + HEADS, new, 0.0)), 0.0)[:, None]
            updates = tl.where(old[:, None], updates, beta * (values - left * _whole(keys, state)))
            overlaps = beta * weights * _whole(keys, tl.trans(keys, 0, 2, 1))
            # Each update is less what the earlier ones have already stored under its key.
            for later in range(slot, slot + tl.sum(new.to(tl.int32))):
                is_earlier = (slots[:, None] == later) & (slots[None, :] < later)
                shares = tl.sum(tl.where(is_earlier, overlaps, 0.0), 0)
                known = tl.sum(shares[:, None] * updates, 0)
                updates -= tl.where(slots[:, None] == later, known[None, :], 0.0)
        else:
            updates = tl.where(old[:, None], updates, steps[:, None] * values)
        result = left * _whole(queries, state) + skip * values
        result += _dot(weights * _whole(queries, tl.trans(keys, 0, 2, 1)), updates)
        target = out + rows.to(tl.int64)[:, None] * (HEADS * VALUE_DIM) + columns
        tl.store(target, result, new[:, None] & in_value)

        new &= own >= 0
        kept = new[:, None] & in_value
        tl.store(_find(cache, block, update_places, kept, USED, STRIDE), updates, kept)
        new &= part == 0
        tl.store(_find(cache, block, decay_places, new, USED, STRIDE), decays, new)
        kept_keys = new[:, None] & in_key & (head % (HEADS // KEY_HEADS) == 0)
        tl.store(_find(cache, block, key_places, kept_keys, USED, STRIDE), keys, kept_keys)

        first, slot = first + _PAGE, slot * 0
        is_more = tl.load(tables + first, first < count, -1) == table
        is_more &= tl.load(positions + first, first < count, -1) >= 0
        is_full = is_more


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e^x), without losing a small e^x in the sum."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
