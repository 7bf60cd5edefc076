"""Estimates the memory that a model's weights take, from its config alone."""

from collections.abc import Iterator
from typing import NamedTuple

from ..spec import (
    AttentionSpec,
    GatedDeltaSpec,
    MLASpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    RecurrentSpec,
    is_gated,
)
from .scheme import QuantConfig


class Projection(NamedTuple):
    """A tensor-parallel rank's part of a matrix that a checkpoint may have quantized."""

    module: str
    outputs: int
    inputs: int
    row_parallel: bool = False
    routed: bool = False  # every routed expert has one

    def cut(self, rank: int, ranks: int) -> tuple[int, range]:
        """The inputs of the whole matrix, and this rank's among them."""
        if not self.row_parallel:
            return self.inputs, range(self.inputs)
        return ranks * self.inputs, range(rank * self.inputs, (rank + 1) * self.inputs)


def weight_bytes(
    spec: ModelSpec,
    config: QuantConfig,
    *,
    layer_bits: float,
    table_bits: float,
    tp: int,
    experts: float,
) -> int:
    """Of the largest of `tp` ranks. `spec` is its part, and it has `experts` routed experts.

    What the checkpoint has not quantized to fewer takes `layer_bits` for each weight, or in
    embeddings and the LM head `table_bits`.
    """
    bits, rest = 0.0, spec.dense_parameters
    for each in projections(spec):
        size, scheme = each.outputs * each.inputs, config.scheme_of(each.module)
        own = layer_bits if each.module.startswith("model.layers.") else table_bits
        cuts = [each.cut(rank, tp) for rank in range(tp)]
        if scheme and scheme.is_kept(cuts[0][0]) and scheme.bits < own:
            own = max(scheme.bits_per_weight(*cut) for cut in cuts)
        bits += own * size * (experts if each.routed else 1)
        rest -= 0 if each.routed else size
    rest -= spec.per_layer_embeddings
    return int(bits + spec.per_layer_embeddings * table_bits + rest * layer_bits) // 8


def projections(spec: ModelSpec) -> Iterator[Projection]:
    """All but routers, gates and the like, which are small, and what is always dequantized."""
    hidden = spec.hidden_size
    for name in ("model.embed_tokens", "lm_head")[: 2 - spec.tied_embeddings]:
        yield Projection(name, spec.vocab_size, hidden)
    for index, (attention, mlp) in enumerate(spec.layers):
        for each in (*_of_attention(attention, hidden), *_of_mlp(mlp, hidden)):
            yield each._replace(module=spec.stored_name(f"model.layers.{index}.{each.module}"))


def _of_attention(
    spec: AttentionSpec | MLASpec | RecurrentSpec, hidden: int
) -> Iterator[Projection]:
    if isinstance(spec, RecurrentSpec):
        block, first = "mamba", "in_proj"
        if isinstance(spec, GatedDeltaSpec):
            block, first = "linear_attn", "in_proj_qkvz" if spec.fused else "in_proj_qkv"
        yield Projection(f"{block}.{first}", spec.qkv_size + spec.values_size, hidden)
        yield Projection(f"{block}.out_proj", hidden, spec.values_size, row_parallel=True)
    elif isinstance(spec, MLASpec):
        queries = spec.num_heads * (spec.nope_dim + spec.rotary_dim)
        if rank := spec.q_lora_rank:
            yield Projection("self_attn.q_a_proj", rank, hidden)
        yield Projection(
            "self_attn.q_b_proj" if rank else "self_attn.q_proj", queries, rank or hidden
        )
        yield Projection("self_attn.kv_a_proj_with_mqa", spec.kv_cache.head_dim, hidden)
        values = spec.num_heads * spec.v_head_dim
        yield Projection("self_attn.o_proj", hidden, values, row_parallel=True)
    else:
        queries = spec.num_heads * spec.head_dim
        yield Projection("self_attn.q_proj", queries * (1 + spec.output_gate), hidden)
        for name in () if spec.shares_kv else "kk" if spec.values_are_keys else "kv":
            yield Projection(f"self_attn.{name}_proj", spec.num_kv_heads * spec.head_dim, hidden)
        yield Projection("self_attn.o_proj", hidden, queries, row_parallel=True)


def _of_mlp(spec: MLPSpec | MoESpec | None, hidden: int) -> Iterator[Projection]:
    if spec is None:
        return
    if routed := isinstance(spec, MoESpec):
        yield from _of_mlp(spec.shared, hidden)
        up, down = (spec.names.up or spec.names.gate).format(0), spec.names.down.format(0)
    elif spec.stacked:
        up, down = f"{spec.name}.input_linear", f"{spec.name}.output_linear"
    else:
        up, down = f"{spec.name}.up_proj", f"{spec.name}.down_proj"
    size = spec.intermediate_size
    yield Projection(up, (1 + is_gated(spec.activation)) * size, hidden, routed=routed)
    yield Projection(down, hidden, size, row_parallel=True, routed=routed)
