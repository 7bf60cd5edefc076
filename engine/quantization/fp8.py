"""FP8 checkpoints with a scale for each block of a matrix. They are dequantized as they load."""

from dataclasses import dataclass

from ..hf_config import HFConfig

SCALES_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class BlockSize:
    rows: int
    columns: int

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.columns)


def read_block_size(config: HFConfig) -> BlockSize | None:
    """Returns None for a checkpoint that is not FP8. Refuses a quantization that is not read."""
    blocks = None
    for key in ("quantization_config", "quantization", "compression_config"):
        if not (values := config.get(key)):
            continue
        method = values.get("quant_method") if isinstance(values, dict) else None
        if (
            key == "quantization_config"
            and method == "mxfp4"
            and config.get("model_type") == "gpt_oss"
        ):
            continue  # its tensors' names say which are quantized
        if key != "quantization_config" or method != "fp8":
            config.unsupported(f"a quantized checkpoint ({key}{f': {method}' if method else ''})")
        if (kind := values.get("fmt") or "e4m3") not in ("e4m3", "float8_e4m3fn"):
            config.unsupported(f"FP8 in the format {kind}")
        if (size := values.get("weight_block_size")) is None:
            config.unsupported("FP8 with no weight_block_size")
        if not isinstance(size, list) or [type(n) is int and n > 0 for n in size] != [True, True]:
            config.invalid(f"weight_block_size must be two positive integers, not {size!r}")
        blocks = BlockSize(*size)
    return blocks
