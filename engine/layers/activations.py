"""The buffers that a step's layers compute in."""

from types import SimpleNamespace

import torch

from ..spec import ModelSpec


class Activations(SimpleNamespace):
    """An attribute for each of `ModelSpec.buffers`, with one row for each token."""

    residual: torch.Tensor
    normed: torch.Tensor
    expert_sums: torch.Tensor  # what routed experts add to; in most models, `residual` itself

    @classmethod
    def allocate(
        cls,
        spec: ModelSpec,
        rows: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> "Activations":
        x = cls()
        for name, (columns, own) in spec.buffers().items():
            kind = getattr(torch, own) if own else dtype
            setattr(x, name, torch.empty(rows, columns, dtype=kind, device=device))
        x.expert_sums = vars(x).get("expert_sums", x.residual)
        return x

    def __getitem__(self, rows: slice) -> "Activations":
        return Activations(**{name: buffer[rows] for name, buffer in vars(self).items()})
