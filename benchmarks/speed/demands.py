"""A roofline model: the least that any engine must read and compute for a step."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

import torch

from warmturn.common.checkpoint import Checkpoint
from warmturn.common.settings import EngineSettings
from warmturn.engine.layers.weights import Weights
from warmturn.engine.models.registry import read_spec
from warmturn.engine.quantization.widths import bits_per_weight
from warmturn.engine.spec import MLASpec, ModelSpec
from warmturn.worker.startup import sizing


@dataclass(frozen=True)
class Demand:
    """The bytes read and the FLOPs done for each token."""

    bytes: float
    flops: float


@dataclass(frozen=True)
class Demands:
    spec: ModelSpec
    weight_bytes: float  # of one value, with its share of the scales
    kv_bytes: int
    head_bytes: float | None = None  # of one of the LM head's values, if that differs

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: EngineSettings | None = None) -> Self:
        spec, settings = read_spec(checkpoint), settings or EngineSettings()
        dtype = Weights(checkpoint, settings.dtype).dtype
        kv_dtype = sizing.kv_cache_dtype(settings, str(dtype).removeprefix("torch."))
        head = dtype.itemsize if settings.quantization == "none" else bits_per_weight("int8") / 8
        tables = spec.vocab_size * spec.hidden_size * (2 - spec.tied_embeddings)
        others = spec.dense_parameters + spec.num_experts * spec.expert_parameters - tables
        whole = sizing.weight_bytes(checkpoint, spec, settings, spec.num_experts)
        return cls(spec, (whole - tables * head) / others, getattr(torch, kv_dtype).itemsize, head)

    def decode(self, streams: int, context: float) -> Demand:
        context = self._seen(context)
        flops = 2 * (self._in_layers(1) + self._head) + self._attention_flops * context
        flops += self._state_flops
        weights = self._read(streams)
        return Demand(weights / streams + self._token_bytes * context + 4 * self._state, flops)

    def prefill(self, tokens: int) -> Demand:
        """A prefill needs only the KV of the last layer, and one row of the LM head."""
        spec, layers = self.spec, len(self.spec.layers)
        context = fmean(map(self._seen, range(1, tokens + 1)))
        whole = 2 * self._in_layers(1) + self._attention_flops * context + self._state_flops
        last = 2 * spec.hidden_size * spec.attention.kv_cache.values_per_token
        flops = whole * spec.last_caching_layer / layers + last + 2 * self._head / tokens
        return Demand(self._read(tokens) / tokens, flops)

    def _read(self, rows: int) -> float:
        """The bytes of weights that a step of `rows` tokens reads."""
        head = self._head * (self.head_bytes or self.weight_bytes)
        return self._in_layers(rows) * self.weight_bytes + head

    def _seen(self, context: float) -> float:
        """How much of a context the average layer reads."""
        return fmean(min(context, each.window or context) for each in self.spec.attention_layers)

    def _in_layers(self, rows: int) -> float:
        """How many of the layers' weights `rows` tokens use, if experts are chosen uniformly."""
        spec = self.spec
        common = spec.dense_parameters - self._head * (1 if spec.tied_embeddings else 2)
        common -= spec.per_layer_embeddings
        if not spec.moe_layers:
            return common
        moe = spec.moe_layers[0]
        distinct = moe.num_experts * (1 - (1 - moe.top_k / moe.num_experts) ** rows)
        return common + distinct * spec.expert_parameters

    @property
    def _head(self) -> int:
        return self.spec.vocab_size * self.spec.hidden_size

    @property
    def _state(self) -> int:
        """The fp32 values of all recurrent layers' state."""
        return sum(layer.key_dim * layer.values_size for layer in self.spec.recurrent_layers)

    @property
    def _state_flops(self) -> int:
        """A token updates the state and reads it."""
        return 4 * self._state

    @property
    def _token_bytes(self) -> float:
        return self.spec.kv_values_per_token * self.kv_bytes

    @property
    def _attention_flops(self) -> int:
        """The FLOPs for one query to attend to one key, over all layers and heads."""
        attention = self.spec.attention
        if isinstance(attention, MLASpec):
            dims = attention.rotary_dim + attention.nope_dim + attention.v_head_dim
        else:
            dims = 2 * attention.head_dim
        return 2 * len(self.spec.attention_layers) * attention.num_heads * dims
