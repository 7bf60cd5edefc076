"""What `--quantization` rounds to. A supervisor sizes memory with it, so it needs no torch."""

from typing import Literal

Rounding = Literal["int8", "int4", "fp8"]

# This many adjacent weights of an output share a bf16 scale.
GROUPS: dict[Rounding, int] = {"int8": 64, "int4": 32, "fp8": 128}


def bits_per_weight(rounding: Rounding) -> float:
    return (4 if rounding == "int4" else 8) + 16 / GROUPS[rounding]
