"""A model: its layers, and what they need together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from ..cache_groups import CacheGroups
from .sublayers import (
    AttentionSpec,
    Buffer,
    MLASpec,
    MLPSpec,
    MoESpec,
    RecurrentSpec,
    SublayerSpec,
    is_gated,
)


class LayerSpec(NamedTuple):
    attention: AttentionSpec | MLASpec | RecurrentSpec
    mlp: MLPSpec | MoESpec | None


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    magnitude: float  # YaRN's factor on the cosines and sines
    context_length: int
    mla_scale: float = 1.0  # YaRN's factor on the scores of latent attention


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    rope: RopeSpec
    tied_embeddings: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what each sublayer adds to the residual stream
    logit_scale: float = 1.0
    num_mtp_layers: int = 0  # for multi-token prediction; they follow `layers`, and are not loaded
    window_rope: RopeSpec | None = None  # of the layers with a window, if it is not `rope`
    norm_offset: float = 0.0  # is added to every norm's stored weight
    # A sublayer's result is normed before it joins the residual stream. A MoE's router and its
    # routed experts then have norms of their own, apart from its shared MLP's, as in Gemma 4.
    post_norms: bool = False
    layer_scalars: bool = False  # each layer ends by scaling the residual stream
    per_layer_size: int = 0  # of the embeddings that each layer has for itself
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    # Pairs of prefixes: of Llama's tensor names, and of the checkpoint's names for the same.
    aliases: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        kinds = {(bool(each.window), each.shape) for each in self.attention_layers}
        if len(kinds) != len(dict(kinds)) or len({shape.scale for _, shape in kinds}) != 1:
            raise ValueError("full attention layers must be alike, and so must windowed ones")
        if len(set(self.recurrent_layers)) > 1 or (self.recurrent_layers and self.windows):
            raise ValueError("recurrent layers must be alike, and beside full attention")

    @property
    def attention_layers(self) -> list[AttentionSpec | MLASpec]:
        return [each for each, _ in self.layers if not isinstance(each, RecurrentSpec)]

    @property
    def recurrent_layers(self) -> list[RecurrentSpec]:
        return [each for each, _ in self.layers if isinstance(each, RecurrentSpec)]

    @property
    def attention(self) -> AttentionSpec | MLASpec:
        """The shape of the layers with full attention, or else of those with a window."""
        return self.attention_shapes[0]

    @property
    def attention_shapes(self) -> list[AttentionSpec | MLASpec]:
        layers = sorted(self.attention_layers, key=lambda each: bool(each.window))
        return list(dict.fromkeys(each.shape for each in layers))

    @property
    def windows(self) -> set[int]:
        return {each.window for each in self.attention_layers if each.window}

    @cached_property
    def cache_groups(self) -> CacheGroups:
        sizes = [shape.kv_cache.values_per_token for shape in self.attention_shapes]
        windows = [each.window for each in self.attention_layers if not each.shares_kv]
        return CacheGroups.of(windows, sizes[0], sizes[-1])

    def cache_place(self, layer: int) -> tuple[int, int]:
        """The group and the index in a page of the KV that one of `attention_layers` reads."""
        layers = self.attention_layers
        owners = [each.window for each in layers[: layer + 1] if not each.shares_kv]
        index = max(i for i, window in enumerate(owners) if window == layers[layer].window)
        return self.cache_groups.places[index]

    @property
    def last_caching_layer(self) -> int:
        """A prompt's tokens need to go only as far as this layer's cache."""
        shares = [isinstance(each, AttentionSpec) and each.shares_kv for each, _ in self.layers]
        return max(index for index, is_sharing in enumerate(shares) if not is_sharing)

    def state_pages(self, page_bytes: int) -> int:
        """The pages of one state block, which has all the recurrent layers' state at one page."""
        layers = self.recurrent_layers
        return layers[0].layout.pages(len(layers), page_bytes) if layers else 0

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        return (self.rope, self.window_rope) if self.window_rope else (self.rope,)

    @property
    def moe_layers(self) -> list[MoESpec]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoESpec)]

    @property
    def num_experts(self) -> int:
        """Routed experts in each MoE layer."""
        return max((moe.num_experts for moe in self.moe_layers), default=0)

    @property
    def kv_values_per_token(self) -> int:
        owners = (each for each in self.attention_layers if not each.shares_kv)
        return sum(each.kv_cache.values_per_token for each in owners)

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert, over all layers."""
        rows = ((2 + is_gated(moe.activation)) * moe.intermediate_size for moe in self.moe_layers)
        return self.hidden_size * sum(rows)

    @property
    def per_layer_embeddings(self) -> int:
        return len(self.layers) * self.per_layer_size * self.vocab_size

    @property
    def dense_parameters(self) -> int:
        """All but the routed experts."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        embeddings += self.per_layer_embeddings
        embeddings += 3 * len(self.layers) * self.per_layer_size * self.hidden_size
        return embeddings + sum(each.parameters(self.hidden_size) for each in self._sublayers())

    def buffers(self) -> dict[str, Buffer]:
        found = {
            "residual": Buffer(self.hidden_size, "float32"),
            "normed": Buffer(self.hidden_size),
        } | ({"update": Buffer(self.hidden_size)} if self.post_norms else {})
        if self.post_norms and self.moe_layers:
            found["expert_sums"] = found["residual"]
        if self.per_layer_size:
            size = Buffer(self.per_layer_size)
            found |= {"embedded": found["normed"], "layer_inputs": size, "layer_gates": size}
        for name, buffer in (item for each in self._sublayers() for item in each.buffers().items()):
            if found.setdefault(name, buffer) != buffer:
                raise ValueError(f"two layers declare the buffer '{name}' with different shapes")
        return found

    def stored_name(self, name: str) -> str:
        """The checkpoint's name for what Llama's name is given."""
        for usual, own in self.aliases:
            if name.startswith(usual):
                return own + name.removeprefix(usual)
        return name

    def shard(self, tp_size: int) -> Self:
        """What each of that many tensor-parallel ranks has. Raises StartupError."""
        layers = (LayerSpec(a.shard(tp_size), mlp and mlp.shard(tp_size)) for a, mlp in self.layers)
        return replace(self, layers=tuple(layers))

    def _sublayers(self) -> Iterator[SublayerSpec]:
        return (sublayer for layer in self.layers for sublayer in layer if sublayer)
