"""Reads a checkpoint's tensors one at a time, checking each against the model's shape."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NoReturn

import torch
from safetensors import SafetensorError, safe_open

from ...common.checkpoint import Checkpoint
from ...common.errors import StartupError
from ..hf_config import HFConfig
from ..quantization import mxfp4
from ..quantization.fp8 import SCALES_SUFFIX, BlockSize, read_block_size

EMBEDDINGS = "model.embed_tokens.weight"

_FLOAT_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}
# Other names for a text model's parts. Of a multimodal checkpoint, the rest is not read.
_RENAMED = {
    re.compile(r"^language_model\.|(?<=^model\.)language_model\."): "",
    re.compile(r"^backbone\."): "model.",
    re.compile(r"^model\.embeddings\."): "model.embed_tokens.",
}
_UNUSED = re.compile(
    r"^(model\.)?(vision_tower|visual|multi_modal_projector|mm_projector|mtp)\."
    r"|^model\.(audio_tower|embed_audio|embed_vision|vision_embedder)\."
    r"|rotary_emb\.inv_freq$"
)
_ALL = slice(None)
_WINDOWS, _WINDOW_BYTES = 16, 4096


@dataclass(frozen=True)
class _Extent:
    file: BinaryIO
    start: int
    size: int
    dtype: str
    shape: list[int]


class Weights:
    """The files stay open, so that experts which are loaded later come from the same ones."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self._checkpoint = checkpoint
        self._blocks = read_block_size(HFConfig(checkpoint.config, checkpoint.name).merged())
        self._extents: dict[str, _Extent] = {}
        for path in checkpoint.weight_files():
            try:
                # It checks the header. Mapped pages would count as this process's memory.
                safe_open(path, framework="pt", backend="pread")
                self._extents.update(_extents(path.open("rb")))
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {_diagnose(path, error)}") from error
        self._unread = {name for name in self._extents if not _UNUSED.search(name)}
        self.dtype: torch.dtype = (
            self._stored_type(EMBEDDINGS) if dtype == "auto" else getattr(torch, dtype)
        )
        if self.dtype == torch.float8_e4m3fn:
            self.dtype = torch.bfloat16

    def __contains__(self, name: str) -> bool:
        return name in self._extents

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = _ALL,
        columns: slice = _ALL,
        index: int = 0,
    ) -> torch.Tensor:
        """Reads these rows and columns. In a stack of matrices, `index` selects one."""
        self.check(name, *shape)
        down, across = range(shape[-2])[rows], range(shape[-1])[columns]
        start = (index * shape[-2] + down.start) * shape[-1]
        part = self._read(name, start, len(down), shape[-1])[:, columns]
        if self._blocks and part.dtype == torch.float8_e4m3fn:
            *_, height, width = self._blocks.scales_shape(shape)
            scales = self._read(name + SCALES_SUFFIX, index * height * width, height, width)
            part = _dequantize(part, scales, self._blocks, down, across)
        return part.to(self.dtype).contiguous()

    def vector(self, name: str, *shape: int) -> torch.Tensor:
        """A whole small tensor, in fp32."""
        self.check(name, *shape)
        return self._read(name, 0, *shape).float()

    def is_mxfp4(self, name: str) -> bool:
        return name + mxfp4.BLOCKS_SUFFIX in self

    def mxfp4_matrix(self, name: str, outputs: int, inputs: int, index: int) -> torch.Tensor:
        """One of a stack of matrices that `check_mxfp4` has passed."""
        shape = outputs, inputs // mxfp4.BLOCK
        start, width = index * shape[0] * shape[1], mxfp4.BLOCK // 2
        blocks = self._read(name + mxfp4.BLOCKS_SUFFIX, start * width, *shape, width)
        scales = self._read(name + mxfp4.SCALES_SUFFIX, start, *shape)
        return mxfp4.dequantize(blocks, scales).to(self.dtype)

    def check_mxfp4(self, name: str, count: int, outputs: int, inputs: int) -> None:
        shape = [count, outputs, inputs / mxfp4.BLOCK]
        for suffix, more in ((mxfp4.BLOCKS_SUFFIX, [mxfp4.BLOCK // 2]), (mxfp4.SCALES_SUFFIX, [])):
            if (stored := self._extent(name + suffix).dtype) != "U8":
                self._refuse_quantized(name + suffix, stored)
            self._check_shape(name + suffix, [*shape, *more])

    def check(self, name: str, *shape: int) -> None:
        """Checks a tensor's type and shape, and counts it as used even if it is not read."""
        if self._stored_type(name) == torch.float8_e4m3fn:
            if not self._blocks or len(shape) < 2 or name.endswith(SCALES_SUFFIX):
                self._refuse_quantized(name, "F8_E4M3")
            self.check(name + SCALES_SUFFIX, *self._blocks.scales_shape(shape))
        self._check_shape(name, [*shape])

    def ignore(self, prefix: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefix)}

    def check_all_read(self) -> None:
        """Refuses a checkpoint with an unused tensor, which is a feature that would be ignored."""
        if self._unread:
            raise StartupError(
                f"{self._checkpoint.name} has {len(self._unread)} tensors that its architecture "
                f"does not use, such as {min(self._unread)}"
            )

    def identity(self) -> str:
        """A digest of the config and of every tensor, the same however the files are sharded.

        A tensor over 64 KiB is sampled, so that this stays quick for any size of model.
        """
        digests = {}
        for name, extent in self._extents.items():
            digest = hashlib.sha256(f"{extent.dtype} {extent.shape}".encode())
            spare, window = max(extent.size - _WINDOW_BYTES, 0), min(_WINDOW_BYTES, extent.size)
            for index in range(_WINDOWS):
                start = extent.start + spare * index // (_WINDOWS - 1)
                digest.update(os.pread(extent.file.fileno(), window, start))
            digests[name] = digest.hexdigest()
        everything = json.dumps([self._checkpoint.config_digest(), digests], sort_keys=True)
        return hashlib.sha256(everything.encode()).hexdigest()[:32]

    def file_stamps(self) -> list[tuple[int, ...]]:
        """Returns what changes with any write to one of the open files, or its replacement."""
        files = dict.fromkeys(extent.file for extent in self._extents.values())
        found = (os.fstat(file.fileno()) for file in files)
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]

    def _extent(self, name: str) -> _Extent:
        if name not in self._extents:
            raise StartupError(f"{self._checkpoint.name} lacks the tensor {name}")
        return self._extents[name]

    def _check_shape(self, name: str, shape: list[float]) -> None:
        if (stored := self._extent(name).shape) != shape:
            raise StartupError(
                f"{self._checkpoint.name}: {name} has the shape {stored}, "
                f"but config.json implies {shape}"
            )
        self._unread.discard(name)

    def _stored_type(self, name: str) -> torch.dtype:
        if (stored := self._extent(name).dtype) not in _FLOAT_TYPES:
            self._refuse_quantized(name, stored)
        return _FLOAT_TYPES[stored]

    def _refuse_quantized(self, name: str, stored: str) -> NoReturn:
        raise StartupError(
            f"{self._checkpoint.name} is a quantized checkpoint ({name} is {stored}), "
            "which Warmturn does not implement"
        )

    def _read(self, name: str, start: int, *shape: int) -> torch.Tensor:
        """Reads values from index `start` on. safetensors' own slices read the whole tensor."""
        extent = self._extents[name]
        part = torch.empty(
            shape, dtype=torch.uint8 if extent.dtype == "U8" else self._stored_type(name)
        )
        rest = part.flatten().view(torch.uint8).numpy().data
        offset = extent.start + start * part.itemsize
        while rest:  # one read gives at most 2 GiB
            if not (count := os.preadv(extent.file.fileno(), [rest], offset)):
                raise StartupError(f"cannot read {extent.file.name}: it is cut short")
            rest, offset = rest[count:], offset + count
        return part


def _dequantize(
    part: torch.Tensor, scales: torch.Tensor, blocks: BlockSize, rows: range, columns: range
) -> torch.Tensor:
    """`part` is these rows and columns of a matrix, and `scales` has all of its blocks."""
    down = torch.arange(rows.start, rows.stop) // blocks.rows
    across = torch.arange(columns.start, columns.stop) // blocks.columns
    return part.float().mul_(scales.float()[:, across][down])


def _extents(file: BinaryIO) -> Iterator[tuple[str, _Extent]]:
    header_bytes = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        place = 8 + header_bytes + start, end - start
        for pattern, usual in _RENAMED.items():
            name = pattern.sub(usual, name)
        yield name, _Extent(file, *place, entry["dtype"], entry["shape"])


def _diagnose(path: Path, error: Exception) -> str:
    if isinstance(error, SafetensorError):
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                return "it is a Git LFS pointer; run `git lfs pull`"
        return f"it is damaged or cut short ({error})"
    return str(error)
