"""The buffers that a step's layers compute in."""

from dataclasses import dataclass, fields

import torch

from .spec import Latent, ModelSpec

_NO_LATENT = Latent(0, None, 0, 0, False)


@dataclass(frozen=True)
class Activations:
    """Each has one row for each token. Those that a model does not use have no columns."""

    residual: torch.Tensor
    normed: torch.Tensor
    qkv: torch.Tensor
    attended: torch.Tensor
    inner: torch.Tensor
    # For experts:
    router_logits: torch.Tensor
    chosen: torch.Tensor
    expert_weights: torch.Tensor
    shared_inner: torch.Tensor
    # For latent attention:
    compressed_queries: torch.Tensor
    plain_queries: torch.Tensor
    rotary_queries: torch.Tensor
    absorbed: torch.Tensor
    latents: torch.Tensor

    @classmethod
    def allocate(cls, spec: ModelSpec, rows: int) -> "Activations":
        mixture, latent, heads = spec.mixture, spec.latent or _NO_LATENT, spec.heads
        rotary, top_k = spec.head_dim if spec.latent else 0, mixture.top_k if mixture else 0
        return cls(
            residual=torch.empty(rows, spec.width),
            normed=torch.empty(rows, spec.width),
            qkv=torch.empty(rows, 0 if spec.latent else spec.qkv_width),
            attended=torch.empty(rows, heads * (latent.value_dim or spec.head_dim)),
            inner=torch.empty(rows, spec.inner),
            router_logits=torch.empty(rows, mixture.experts if mixture else 0),
            chosen=torch.empty(rows, top_k, dtype=torch.int32),
            expert_weights=torch.empty(rows, top_k),
            shared_inner=torch.empty(rows, mixture.shared_inner if mixture else 0),
            compressed_queries=torch.empty(rows, latent.query_rank or 0),
            plain_queries=torch.empty(rows, heads * latent.plain_dim),
            rotary_queries=torch.empty(rows, heads * rotary),
            absorbed=torch.empty(rows, heads * latent.rank),
            latents=torch.empty(rows, latent.rank + rotary),
        )

    def __getitem__(self, rows: slice) -> "Activations":
        return Activations(*(getattr(self, field.name)[rows] for field in fields(self)))
