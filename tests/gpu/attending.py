"""What the tests of attention share."""

from tests.gpu.duties import shape

COMMON = {"grouped": shape(6, 2, 64), "latent": shape(2, dim=64, rank=512)}


def decodes(*lengths):
    return [range(length - 1, length) for length in lengths]


def attend(kernels, spec, batch, queries):
    """Stores nothing. `queries` has enough columns for either kind of attention."""
    dim = spec.latent.rank if spec.latent else spec.head_dim
    out = queries[:, : spec.heads * dim].clone()
    if spec.latent:
        rotary = queries[:, -spec.heads * spec.head_dim :].contiguous()
        kernels.attend_latent(out, rotary, batch, 1, spec.attention_scale)
    else:
        qkv = queries[:, : spec.qkv_width].contiguous()
        kernels.attend(out, qkv, batch, 1, spec.attention_scale)
    return out
