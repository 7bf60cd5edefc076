"""The kinds of attention and of MLP that a layer is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, Self

from ...common.errors import StartupError
from ..cache_groups import StateLayout

# The ids of routed experts that are loaded, and dropped, together.
ExpertShard = tuple[int, ...]


# What a gated MLP makes of a gate and an up value:
# - silu: silu(gate) * up.
# - gelu_tanh: the same with GELU, in its tanh approximation.
# - clamped_swiglu: gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), where the gate is at most
#   SWIGLU_LIMIT, and up is within that of zero.
# - relu2: relu(up) ** 2. It alone has no gate.
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu", "relu2"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


def is_gated(activation: Activation) -> bool:
    return activation != "relu2"


class KVCacheSpec(NamedTuple):
    """What a layer caches for each token: a key and a value for each head, or one latent."""

    num_kv_heads: int
    head_dim: int
    latent: bool = False

    @property
    def values_per_token(self) -> int:
        return self.num_kv_heads * self.head_dim * (1 if self.latent else 2)


class Buffer(NamedTuple):
    """An activation buffer, with a row for each token of a step."""

    columns: int
    dtype: str | None = None  # the name of a torch type; by default the backend's own


class SublayerSpec(ABC):
    """One half of a decoder layer: it norms the residual stream, and adds its result to it."""

    @abstractmethod
    def buffers(self) -> dict[str, Buffer]:
        """By name. Layers run one after another, so those that use a name share its buffer."""

    @abstractmethod
    def parameters(self, hidden_size: int) -> int:
        """In its matrices, less any routed experts. Norms and biases are too small to count."""

    @abstractmethod
    def shard(self, tp_size: int) -> Self:
        """What each of that many tensor-parallel ranks has."""


class QueryScaling(NamedTuple):
    """A query is multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionSpec(SublayerSpec):
    """Multi-head or grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    qk_norm: bool = False  # over each head
    wide_qk_norm: bool = False  # over all of a token's queries at once, and over all its keys
    unrotated_dim: int = 0  # the values at a head's end that have no rotary embedding
    window: int | None = None  # a query sees only this many tokens, itself among them
    sinks: bool = False  # each head has a learned score, which takes weight from all its tokens
    query_scaling: QueryScaling | None = None
    value_norm: bool = False  # over each head, with no weight
    values_are_keys: bool = False  # k_proj gives both, before their norms
    shares_kv: bool = False  # it has only queries, and reads the last earlier layer with its window
    output_gate: bool = False  # q_proj also gives each head a gate, whose sigmoid scales its result
    kv_replicas: int = 1  # how many tensor-parallel ranks hold each KV head

    @property
    def kv_cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.num_kv_heads, self.head_dim)

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.unrotated_dim

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + (0 if self.shares_kv else 2 * self.num_kv_heads)) * self.head_dim

    @property
    def shape(self) -> Self:
        """All that the kernels are planned and checked for."""
        return replace(self, window=None, shares_kv=False)

    @property
    def buffer_names(self) -> tuple[str, str]:
        """Of its queries, keys and values, and of its results. Layers may differ in their sizes."""
        return f"qkv_{self.qkv_size}", f"attended_{self.num_heads * self.head_dim}"

    def buffers(self) -> dict[str, Buffer]:
        squares = {"mean_squares": Buffer(2, "float32")} if self.wide_qk_norm else {}
        (qkv, attended), results = self.buffer_names, Buffer(self.num_heads * self.head_dim)
        gates = {"output_gates": results} if self.output_gate else {}
        return {qkv: Buffer(self.qkv_size), attended: results, **squares, **gates}

    def parameters(self, hidden_size: int) -> int:
        outputs = self.num_heads * self.head_dim * (1 + self.output_gate)
        return hidden_size * (self.qkv_size + outputs)

    def shard(self, tp_size: int) -> Self:
        heads = _divide(self.num_heads, tp_size, "attention heads")
        replicas = 1 if tp_size % self.num_kv_heads else tp_size // self.num_kv_heads
        kv_heads = _divide(self.num_kv_heads * replicas, tp_size, "KV heads")
        return replace(self, num_heads=heads, num_kv_heads=kv_heads, kv_replicas=replicas)


@dataclass(frozen=True)
class MLASpec(SublayerSpec):
    """Multi-head latent attention, as in DeepSeek-V2."""

    num_heads: int
    kv_lora_rank: int
    q_lora_rank: int | None
    nope_dim: int  # the part of a query or key that is not rotated
    rotary_dim: int
    v_head_dim: int
    scale: float
    interleaved: bool  # the checkpoint pairs each rotary value with its neighbour
    window: ClassVar[None] = None
    shares_kv: ClassVar[bool] = False

    @property
    def shape(self) -> Self:
        return self

    @property
    def kv_cache(self) -> KVCacheSpec:
        return KVCacheSpec(1, self.kv_lora_rank + self.rotary_dim, latent=True)

    def buffers(self) -> dict[str, Buffer]:
        return {
            "compressed_queries": Buffer(self.q_lora_rank or 0),
            "nope_queries": Buffer(self.num_heads * self.nope_dim),
            "rotary_queries": Buffer(self.num_heads * self.rotary_dim),
            "latents": Buffer(self.kv_cache.head_dim),
            "absorbed": Buffer(self.num_heads * self.kv_lora_rank),
            "attended": Buffer(self.num_heads * self.v_head_dim),
        }

    def parameters(self, hidden_size: int) -> int:
        queries, rank = self.num_heads * (self.nope_dim + self.rotary_dim), self.q_lora_rank
        return (
            (rank * (hidden_size + queries) if rank else hidden_size * queries)
            + hidden_size * (self.kv_cache.head_dim + self.num_heads * self.v_head_dim)
            + self.kv_lora_rank * self.num_heads * (self.nope_dim + self.v_head_dim)
        )

    def shard(self, tp_size: int) -> Self:
        return replace(self, num_heads=_divide(self.num_heads, tp_size, "attention heads"))


@dataclass(frozen=True)
class RecurrentSpec(SublayerSpec):
    """A layer that keeps a [key_dim, value_dim] state for each head, and no KV.

    Queries, keys and values first pass through a short causal convolution. Each token then decays
    the state and adds key x update to it, and its result is query . state.
    """

    num_key_heads: int  # each serves several value heads
    num_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    key_replicas: int = 1  # how many tensor-parallel ranks hold each key head
    gates_per_head: ClassVar[int]

    @property
    def keys_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def values_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.keys_size + self.values_size

    @property
    def layout(self) -> StateLayout:
        sizes = (self.num_heads, self.key_dim, self.value_dim, self.keys_size)
        return StateLayout.of(*sizes, self.qkv_size, self.conv_size)

    def buffers(self) -> dict[str, Buffer]:
        qkv, values = Buffer(self.qkv_size), Buffer(self.values_size)
        gates = Buffer(self.gates_per_head * self.num_heads, "float32")
        return {"mixed": qkv, "convolved": qkv, "gates": gates, "scanned": values, "z": values}

    def parameters(self, hidden_size: int) -> int:
        gates = self.gates_per_head * self.num_heads
        return hidden_size * (self.qkv_size + 2 * self.values_size + gates)

    def shard(self, tp_size: int) -> Self:
        heads = _divide(self.num_heads, tp_size, "recurrent heads")
        replicas = 1 if tp_size % self.num_key_heads else tp_size // self.num_key_heads
        key_heads = _divide(self.num_key_heads * replicas, tp_size, "recurrent key heads")
        return replace(self, num_heads=heads, num_key_heads=key_heads, key_replicas=replicas)


@dataclass(frozen=True)
class GatedDeltaSpec(RecurrentSpec):
    """Gated DeltaNet. The update is beta * (value - key . state), with keys of unit length."""

    fused: bool = False  # the checkpoint has in_proj_qkvz and in_proj_ba, as Qwen3-Next's does
    gates_per_head = 2  # the step size, and beta


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba-2, whose C, B, x and groups are the queries, keys, values and key heads here.

    The update is step size * value.
    """

    gates_per_head = 1  # the step size, dt

    def buffers(self) -> dict[str, Buffer]:
        return super().buffers() | {"mean_squares": Buffer(2, "float32")}

    def shard(self, tp_size: int) -> Self:
        """A group is normed as a whole: on one rank, or with a sum over all."""
        if 1 < self.num_key_heads < tp_size:
            raise StartupError(f"--tp {tp_size} exceeds the model's {self.num_key_heads} groups")
        return super().shard(tp_size)


@dataclass(frozen=True)
class MLPSpec(SublayerSpec):
    intermediate_size: int
    name: str = "mlp"  # of its tensors within the layer
    activation: Activation = "silu"
    stacked: bool = False  # its tensors are input_linear, with gate and up rows, and output_linear
    output_gate: bool = False  # the sigmoid of one more projection, {name}_gate, scales its result

    @property
    def buffer_name(self) -> str:
        return f"intermediate_{self.intermediate_size}"

    def buffers(self) -> dict[str, Buffer]:
        gate = {"mlp_gate": Buffer(1)} if self.output_gate else {}
        return {self.buffer_name: Buffer(self.intermediate_size), **gate}

    def parameters(self, hidden_size: int) -> int:
        rows = (2 + is_gated(self.activation)) * self.intermediate_size + self.output_gate
        return hidden_size * rows

    def shard(self, tp_size: int) -> Self:
        size = _divide(self.intermediate_size, tp_size, "intermediate values")
        return replace(self, intermediate_size=size)


class ExpertNames(NamedTuple):
    """A layer's expert tensors. `{}` stands for the expert; without it, all are stacked in one."""

    router: str = "mlp.gate"
    gate: str = "mlp.experts.{}.gate_proj"  # with no `up`, it has all of the first projection
    up: str | None = "mlp.experts.{}.up_proj"
    down: str = "mlp.experts.{}.down_proj"
    router_bias: str = "mlp.gate.e_score_correction_bias"  # of sigmoid routing
    suffix: str = ".weight"  # of `gate`, `up` and `down`
    scales: str | None = None  # a learned factor on each expert's weight
    # As gpt-oss stores them: stacked, with biases, and with gate and up rows taking turns.
    interleaved: bool = False


@dataclass(frozen=True)
class ExpertRouting:
    """How a token's experts are chosen and weighed."""

    renormalize: bool  # over the chosen experts
    # Scores are sigmoids, not a softmax. A learned bias then steers the choice but not the
    # weights, and a group counts by its best two experts, not its best one.
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class MoESpec(SublayerSpec):
    """A mixture of MLPs, of which a router chooses `top_k` for each token."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    routing: ExpertRouting
    names: ExpertNames = field(default_factory=ExpertNames)
    shared: MLPSpec | None = None  # the experts that every token uses
    activation: Activation = "silu"

    def buffers(self) -> dict[str, Buffer]:
        return {
            "router_logits": Buffer(self.num_experts, "float32"),
            "topk_ids": Buffer(self.top_k, "int32"),
            "topk_weights": Buffer(self.top_k, "float32"),
        } | (self.shared.buffers() if self.shared else {})

    def parameters(self, hidden_size: int) -> int:
        shared = self.shared.parameters(hidden_size) if self.shared else 0
        return hidden_size * self.num_experts + shared

    def shard(self, tp_size: int) -> Self:
        size = _divide(self.intermediate_size, tp_size, "intermediate values in an expert")
        return replace(
            self, intermediate_size=size, shared=self.shared and self.shared.shard(tp_size)
        )


def _divide(size: int, tp_size: int, what: str) -> int:
    if size % tp_size:
        raise StartupError(f"--tp {tp_size} does not divide the model's {size} {what}")
    return size // tp_size
