"""MXFP4, in which gpt-oss's experts are published. They are dequantized as they load.

A block is 32 values of 4 bits (e2m1), the earlier of two in a byte's low half. Its scale is one
byte: a power of two, with a bias of 127.
"""

import torch

BLOCK = 32
BLOCKS_SUFFIX, SCALES_SUFFIX = "_blocks", "_scales"
_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def dequantize(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """From bytes of [rows, blocks, BLOCK / 2] and [rows, blocks], to fp32 [rows, values]."""
    values = torch.tensor([*_SIZES, *(-size for size in _SIZES)])
    by_byte = torch.stack((values.repeat(16), values.repeat_interleave(16)), dim=1)
    pairs = torch.nn.functional.embedding(blocks.int(), by_byte)
    return pairs.mul_(torch.exp2(scales.float() - 127)[..., None, None]).flatten(1)
