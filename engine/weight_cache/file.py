"""The format of a weight cache file: how one is written, and how it is mapped and checked.

A file is a header, the tensors' bytes, a JSON index and a trailer. docs/running.md has the details.
"""

import contextlib
import ctypes
import errno
import json
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

FORMAT_VERSION = 1

_MAGIC = b"WTWEIGHT"
_HEADER = struct.Struct("<8sI")  # the magic and the version
# The index's offset, the XXH3-128 of all before the index, and that of the index.
_TRAILER = struct.Struct("<Q16s16s")
_ALIGNMENT = 128
# Files are written and read in aligned runs of whole huge pages. The page cache then holds them in
# folios of 2 MiB where the file system can, and those are mapped as huge pages.
_RUN_BYTES = 8 << 20
_MADV_POPULATE_READ = 22  # since Linux 5.14


class DamagedFile(Exception):
    """The file is not what a writer left for this key. The message says how."""


class WeightFileWriter:
    """Appends to an empty file. Any method may raise OSError."""

    def __init__(self, descriptor: int) -> None:
        self.size = 0
        self._descriptor = descriptor
        self._run = memoryview(mmap.mmap(-1, _RUN_BYTES, flags=mmap.MAP_PRIVATE))
        self._checksum = xxhash.xxh3_128()
        self.append(_HEADER.pack(_MAGIC, FORMAT_VERSION))

    def append(self, data: bytes | memoryview) -> int:
        """Returns the offset of `data`, which is aligned for any vector."""
        offset = self.size
        for part in (data, bytes(-len(data) % _ALIGNMENT)):
            self._checksum.update(part)
            self._add(part)
        return offset

    def finish(self, key: str, records: list[Any], warnings: dict[str, str]) -> None:
        index = json.dumps({"key": key, "records": records, "warnings": warnings}).encode()
        checksums = self._checksum.digest(), xxhash.xxh3_128_digest(index)
        self._add(index + _TRAILER.pack(self.size, *checksums))
        self._write(self._run[: self.size % _RUN_BYTES])
        os.fsync(self._descriptor)  # some file systems report a full disk only here

    def _add(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            start = self.size % _RUN_BYTES
            count = min(len(rest), _RUN_BYTES - start)
            self._run[start : start + count] = rest[:count]
            rest, self.size = rest[count:], self.size + count
            if start + count == _RUN_BYTES:
                self._write(self._run)

    def _write(self, data: memoryview) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]


class WeightFile:
    """A read-only mapping of a file. It keeps the file open, and so keeps any lock on it."""

    def __init__(self, descriptor: int, key: str) -> None:
        """Checks all but the tensors' bytes. Raises DamagedFile."""
        size = os.fstat(descriptor).st_size
        if size < _HEADER.size + _TRAILER.size:
            raise DamagedFile("it is cut short")
        self.mapping = mapping = mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
        # This comes before any read. Even one `pread` of the header would start read-ahead in small
        # pages, which then goes on through the whole file.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        magic, version = _HEADER.unpack(self._read(0, _HEADER.size))
        if magic != _MAGIC:
            raise DamagedFile("it is not a weight cache file")
        if version != FORMAT_VERSION:
            raise DamagedFile(f"its format is version {version}, not {FORMAT_VERSION}")
        end = size - _TRAILER.size
        self.tensor_bytes, self._checksum, index_checksum = _TRAILER.unpack(self._read(end, size))
        text = self._read(min(self.tensor_bytes, end), end)
        if xxhash.xxh3_128_digest(text) != index_checksum:
            raise DamagedFile("it is cut short, or its index has changed")
        index = json.loads(bytes(text))
        if index["key"] != key:
            raise DamagedFile("it holds other weights")
        self.records: list[Any] = index["records"]
        self.warnings: dict[str, str] = index["warnings"]

    def load(self, verify: bool, on_read: Callable[[int], None]) -> None:
        """Makes every page resident, and with `verify` checks the bytes. Raises DamagedFile."""
        checksum = xxhash.xxh3_128()
        for start in range(0, self.tensor_bytes, _RUN_BYTES):
            run = self._read(start, min(start + _RUN_BYTES, self.tensor_bytes))
            if verify:
                checksum.update(run)
            on_read(len(run))
        if verify and checksum.digest() != self._checksum:
            raise DamagedFile("its checksum does not match")
        # Unlike a process's own memory, an idle file's pages may be evicted even with no swap.
        # This fails, and changes nothing, without CAP_IPC_LOCK or a high enough `ulimit -l`.
        address = np.frombuffer(self.mapping, np.uint8).ctypes.data
        ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(self.mapping)))

    def _read(self, start: int, end: int) -> memoryview:
        """Faults the pages in by a call, so that a disk's error is an exception and not SIGBUS."""
        view, first = memoryview(self.mapping)[start:end], start - start % mmap.PAGESIZE
        try:
            self.mapping.madvise(_MADV_POPULATE_READ, first, end - first)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError("the system has no room for the cached weights") from error
            if error.errno != errno.EINVAL:
                raise DamagedFile("it cannot be read") from error
            bytes(view[:: mmap.PAGESIZE])  # an older kernel
        return view
