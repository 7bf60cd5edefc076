"""A model's shape, and a checked view of the config.json that it is read from."""

from dataclasses import dataclass
from typing import Any, NoReturn

from ...wire.errors import StartupError


class Config:
    """Typed access to config.json, or to an object in it. A null counts as absent."""

    def __init__(self, values: dict[str, Any], model: str) -> None:
        self.values = values
        self.model = model

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            self.reject(f"{key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not value > 0:
            self.reject(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def reject(self, problem: str) -> NoReturn:
        raise StartupError(f"{self.model}: config.json: {problem}")

    def refuse(self, feature: str) -> NoReturn:
        raise StartupError(f"{self.model} uses {feature}, which Warmturn does not implement")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    context_length: int


@dataclass(frozen=True)
class ExpertNames:
    """Where a layer's expert weights are. `{}` is the expert; without it they are stacked."""

    router: str
    gate: str  # with no `up`, it holds the gate rows and then the up rows
    up: str | None
    down: str


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    inner: int
    renormalize: bool
    layers: frozenset[int]
    names: ExpertNames


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    attention_scale: float
    head_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mixture: Mixture | None = None

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_dim

    @property
    def parameters(self) -> int:
        """In the matrices; norms and biases are too small to count."""
        inner = self.layers * self.inner
        routers = 0
        if self.mixture:
            routers = len(self.mixture.layers) * self.mixture.experts
            inner += routers * self.mixture.inner - len(self.mixture.layers) * self.inner
        attention = self.layers * (self.qkv_width + self.heads * self.head_dim)
        embeddings = self.vocabulary * (1 if self.tied_embeddings else 2)
        return self.width * (3 * inner + routers + attention + embeddings)
