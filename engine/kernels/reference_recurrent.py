"""The reference backend's recurrent kernels: one token at a time, as the papers define them."""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from ...wire.pages import PAGE_TOKENS
from ..spec import GatedDeltaSpec, RecurrentSpec
from .interface import NO_BLOCK, Batch


class LayerBlock:
    """A copy of one layer's part of a state block, with a view for each part of `StateLayout`."""

    def __init__(self, batch: Batch, layer: int, spec: RecurrentSpec, block: int) -> None:
        assert batch.states is not None
        layout, heads, device = spec.layout, spec.num_heads, batch.cache.device
        self._floats, self._places = batch.cache.flatten(1).view(torch.float32), None
        self.values = torch.zeros(layout.size, device=device)
        if block != NO_BLOCK:
            used = layout.page_floats(batch.page_bytes)
            indices = torch.arange(layer * layout.size, (layer + 1) * layout.size, device=device)
            self._places = batch.states.pages[block][indices // used], indices % used
            self.values = self._floats[self._places]
        state, keys, updates, decays, inputs = self.values.tensor_split(layout[:4])
        self.state = state.view(heads, spec.key_dim, -1)
        self.keys = keys.view(PAGE_TOKENS, -1, spec.key_dim)
        self.updates = updates.view(heads, PAGE_TOKENS, -1)
        self.decays = decays.view(heads, PAGE_TOKENS)
        count = spec.conv_size - 1 + PAGE_TOKENS
        self.inputs = inputs[: count * spec.qkv_size].view(count, -1)

    def state_after(self, tokens: int) -> torch.Tensor:
        if not tokens:
            return self.state
        last, group = self.decays[:, tokens - 1, None], len(self.state) // self.keys.shape[1]
        weights = (last - self.decays[:, :tokens]).exp()
        keys = self.keys[:tokens].repeat_interleave(group, 1)
        added = torch.einsum("ht,thk,htv->hkv", weights, keys, self.updates[:, :tokens])
        return self.state * last.exp()[..., None] + added

    def save(self) -> None:
        if self._places is not None:
            self._floats[self._places] = self.values


def causal_conv(
    out: torch.Tensor,
    x: torch.Tensor,
    batch: Batch,
    layer: int,
    spec: RecurrentSpec,
    weights: torch.Tensor,
) -> None:
    behind = spec.conv_size - 1
    for rows, slot, block, earlier, tokens in _runs(batch, layer, spec):
        end = slot + rows.stop - rows.start
        inputs = torch.cat((earlier.inputs[tokens : tokens + behind], x[rows]))
        block.inputs[slot : behind + end] = inputs
        windows = inputs.unfold(0, spec.conv_size, 1)
        out[rows] = functional.silu((windows * weights[:-1].T).sum(-1) + weights[-1])


def scan(
    out: torch.Tensor,
    qkv: torch.Tensor,
    gates: torch.Tensor,
    batch: Batch,
    layer: int,
    spec: RecurrentSpec,
    heads: torch.Tensor,
) -> None:
    is_delta, group = isinstance(spec, GatedDeltaSpec), spec.num_heads // spec.num_key_heads
    parts = qkv.split((spec.keys_size, spec.keys_size, spec.values_size), dim=1)
    queries, keys = (part.unflatten(1, (-1, spec.key_dim)) for part in parts[:2])
    values = parts[2].unflatten(1, (-1, spec.value_dim))
    if is_delta:
        queries, keys = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
        queries = queries / math.sqrt(spec.key_dim)
    rate, bias, skip = heads
    steps = functional.softplus(gates[:, : spec.num_heads] + bias)
    for rows, first, block, earlier, tokens in _runs(batch, layer, spec):
        state = earlier.state_after(tokens)
        if first == 0:
            block.state.copy_(state)
        for slot, row in enumerate(range(rows.start, rows.stop), first):
            query, key = (x[row].repeat_interleave(group, 0)[..., None] for x in (queries, keys))
            state = state * (rate * steps[row]).exp()[:, None, None]
            if is_delta:
                beta = gates[row, spec.num_heads :, None].sigmoid()
                update = beta * (values[row] - (key * state).sum(1))
            else:
                update = steps[row, :, None] * values[row]
            state = state + key * update[:, None]
            out[row] = ((query * state).sum(1) + skip[:, None] * values[row]).flatten()
            block.keys[slot], block.updates[:, slot] = keys[row], update
            block.decays[:, slot] = rate * steps[row] + (block.decays[:, slot - 1] if slot else 0)


def _runs(
    batch: Batch, layer: int, spec: RecurrentSpec
) -> Iterator[tuple[slice, int, LayerBlock, LayerBlock, int]]:
    """For each run of rows in one page, yields: the rows, the first one's place in the page, the
    block to write, the block to go on from, and how many tokens of that one's log come before.
    """
    assert batch.states is not None
    tables, slots = batch.tables.tolist(), (batch.positions % PAGE_TOKENS).tolist()
    owns, previous = batch.states.own.tolist(), batch.states.previous.tolist()
    firsts = {row for row, table in enumerate(tables) if row == 0 or table != tables[row - 1]}
    starts = [row for row, slot in enumerate(slots) if slot == 0 or row in firsts]
    block = None
    for start, end in zip(starts, [*starts[1:], len(slots)], strict=False):
        earlier, tokens = block, PAGE_TOKENS
        if earlier is None or start in firsts:
            earlier = LayerBlock(batch, layer, spec, previous[start])
            tokens = slots[start] if previous[start] == owns[start] else PAGE_TOKENS
        block = LayerBlock(batch, layer, spec, owns[start])
        yield slice(start, end), slots[start], block, earlier, tokens
        block.save()
