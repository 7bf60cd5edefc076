"""Fits the KV pools and the longest sequence to memory, before any weights are loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.models.spec import ModelSpec
from ..wire.checkpoint import Checkpoint
from ..wire.errors import StartupError
from ..wire.pages import PAGE_TOKENS, pages_for
from ..wire.settings import EngineSettings

_DEFAULT_POOL_BYTES = 2 << 30
_SMALLEST_DEFAULT_POOL_TOKENS = 1024
# Python, torch, NIXL and gRPC, and the buffers of a step.
_WORKER_OVERHEAD_BYTES = 500 << 20


@dataclass(frozen=True)
class Size:
    kv_tokens: int
    max_model_len: int


def kv_cache_dtype(settings: EngineSettings) -> str:
    # float16 moves logprobs about a third as much as bfloat16 does.
    names = {"auto": "float16", "fp8": "float8_e4m3fn"}
    return names.get(settings.kv_cache_dtype, settings.kv_cache_dtype)


def fit(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    settings: EngineSettings,
    max_model_len: int | None,
    *,
    ranks: Sequence[int],
    memory: int,
) -> Size:
    """The one size for processes that share `memory` bytes. `ranks` has each one's --ep."""
    _check_ranks(checkpoint.name, spec, max(ranks))
    context = spec.rope.context_length
    if max_model_len and max_model_len > context:
        raise StartupError(f"--max-model-len {max_model_len} exceeds the model's {context} tokens")
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    workers = len(ranks)
    experts = sum(math.ceil(spec.experts / size) for size in ranks) / workers
    parameters = spec.common_parameters + int(experts * spec.expert_parameters)
    weights = parameters * _bytes_of(stored if settings.dtype == "auto" else settings.dtype)
    page_bytes = math.prod(spec.page_shape) * _bytes_of(kv_cache_dtype(settings))
    room = memory // workers - weights - _WORKER_OVERHEAD_BYTES

    if settings.kv_tokens:
        pages = pages_for(settings.kv_tokens)
    else:
        useful = settings.max_num_seqs * pages_for(context)
        least = pages_for(max_model_len or min(context, _SMALLEST_DEFAULT_POOL_TOKENS))
        # A fifth of the room is left for whatever else the machine runs.
        pages = max(least, min(useful, min(_DEFAULT_POOL_BYTES, room * 4 // 5) // page_bytes))
    kv_tokens = pages * PAGE_TOKENS

    if pages * page_bytes > room:
        needed = workers * (weights + _WORKER_OVERHEAD_BYTES + pages * page_bytes)
        remedies = ["lower --kv-tokens or --max-model-len"] if room > page_bytes else []
        remedies += ["run fewer workers, as with --prefill 0"] if workers > 1 else []
        raise StartupError(
            f"not enough memory: {_gib(needed)} is needed and {_gib(memory)} is available "
            f"({workers} x [{_gib(weights)} of weights + {_gib(pages * page_bytes)} for "
            f"{kv_tokens} KV tokens + {_gib(_WORKER_OVERHEAD_BYTES)}]); "
            + ", or ".join(remedies or ["use a smaller model"])
        )
    if max_model_len and max_model_len > kv_tokens:
        raise StartupError(f"--max-model-len {max_model_len} exceeds --kv-tokens {kv_tokens}")
    return Size(kv_tokens, max_model_len or min(context, kv_tokens))


def _check_ranks(model: str, spec: ModelSpec, size: int) -> None:
    if size > max(spec.experts, 1):
        raise StartupError(
            f"--ep {size} needs at least {size} experts, and {model} has {spec.experts or 'none'}"
        )


def _bytes_of(dtype: object) -> int:
    return {"float32": 4, "float8_e4m3fn": 1}.get(str(dtype), 2)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
