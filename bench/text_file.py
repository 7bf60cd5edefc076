"""Opens a text file however it was saved: compressed or not, in any Unicode encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from .errors import BenchError

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet: save it as CSV",
    b"PAR1": "is a Parquet file: convert it to CSV or JSON Lines",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: unpack it first",
}
_NOT_THE_DATA = {
    "version https://git-lfs": "is a Git LFS pointer, not the data: fetch it with `git lfs pull`",
    "<!doctype html": "is a web page, not the data: download the raw file",
    "<html": "is a web page, not the data: download the raw file",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become lone surrogates, so that they spoil only their record."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            for magic, decompress in _COMPRESSED.items():
                if file.peek(8).startswith(magic):
                    file = stack.enter_context(decompress(file))
            head = file.peek(256)[:256]
            encoding = _encoding(head)
            _refuse_other_files(path, head, encoding)
            yield stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
    except (EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise BenchError(f"{path} is cut short or damaged: {error}") from error
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror or error}") from error


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[1:4:2] == b"\0\0":
        return "utf-16-le"
    if head[0:3:2] == b"\0\0":
        return "utf-16-be"
    return "utf-8-sig"


def _refuse_other_files(path: Path, head: bytes, encoding: str) -> None:
    if not head:
        raise BenchError(f"{path} is empty")
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BenchError(f"{path} {what}")
    text = head.decode(encoding, "replace").lstrip().lower()
    for start, what in _NOT_THE_DATA.items():
        if text.startswith(start):
            raise BenchError(f"{path} {what}")
