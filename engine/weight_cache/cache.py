"""Loads each part of a model from its file in the cache, and first writes the file if need be."""

import contextlib
import logging
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
import xxhash

from ...common.progress import ProgressLog, format_bytes
from .file import FORMAT_VERSION, DamagedFile, WeightFile, WeightFileWriter
from .folder import CacheEntry, CacheFolder, EntryName, digest, warn_unshared
from .load_warnings import LoadWarnings
from .packing import Built, Packer, WeightSource
from .records import MappedPacker, RecordingPacker

log = logging.getLogger(__name__)


class WeightCache(WeightSource):
    """Under its entry's lock, a part is mapped, or else is packed into a file and then mapped.

    So of several workers one packs while the others wait, and all get their matrices in the same
    way. Whatever goes wrong with the cache, the part is packed in this process's own memory.
    """

    def __init__(
        self,
        folder: CacheFolder,
        warnings: LoadWarnings,
        model: str,
        layout: object,
        checkpoint: object,
    ) -> None:
        """`model` is the first digest of its entries' names. The other two are JSON values.

        `layout` tells apart the entries that may be wanted side by side. `checkpoint` identifies
        the checkpoint's files: an entry that was packed from others is stale.
        """
        self._warnings = warnings
        self._folder, self._model, self._layout = folder, model, layout
        self._version = digest(FORMAT_VERSION, _CODE_DIGEST, checkpoint)
        self._writes = True

    def load(self, part: str, parameters: int, build: Callable[[Packer], Built]) -> Built:
        name = EntryName(self._model, digest(part, self._layout), self._version)
        file = None
        try:
            with self._folder.locked(name, wait=self._writes) as entry:
                file = self._map(entry, name, part)
                if not file and self._writes:
                    self._write(entry, name, part, parameters, build)
                    file = self._map(entry, name, part)
        except OSError as error:
            if self._writes:
                warn_unshared(self._folder, error)
            self._writes = False
        if not file:
            return super().load(part, parameters, build)
        with contextlib.suppress(OSError):  # the limit may have been lowered
            self._folder.make_room(0)
        for topic, problem in file.warnings.items():
            self._warnings.warn(topic, problem)
        return build(MappedPacker(file))

    def stop_writing(self) -> None:
        self._writes = False

    def _map(self, entry: CacheEntry, name: EntryName, part: str) -> WeightFile | None:
        try:
            with entry.opened() as (descriptor, verify):
                file = WeightFile(descriptor, str(name))
                progress = ProgressLog(f"reading {part} from the weight cache", file.tensor_bytes)

                def on_read(size: int) -> None:
                    progress.advance(size)
                    entry.touch()

                file.load(verify, on_read)
        except FileNotFoundError:
            return None
        except DamagedFile as error:
            log.warning("discarding %s: %s", entry.path, str(error))
            entry.delete()
            return None
        log.debug("mapped %s from %s%s", part, entry.path, ", and verified it" * verify)
        return file

    def _write(
        self,
        entry: CacheEntry,
        name: EntryName,
        part: str,
        parameters: int,
        build: Callable[[Packer], object],
    ) -> None:
        began = time.monotonic()
        self._folder.tidy(name)
        with entry.created() as descriptor:
            writer = WeightFileWriter(descriptor)
            progress = ProgressLog(f"packing {part}", parameters, in_bytes=False)
            build(packer := RecordingPacker(progress, writer, self._folder.make_room, entry.touch))
            writer.finish(str(name), packer.records, self._warnings.given)
        if parameters:
            size, seconds = format_bytes(writer.size), time.monotonic() - began
            log.info("packed %s into %s: %s in %.1f s", part, self._folder.path, size, seconds)


def _code_digest() -> str:
    """Returns a digest of the releases, and of the engine's source and native code as installed."""
    checksum = xxhash.xxh3_128(f"{version('warmturn')} {torch.__version__}".encode())
    engine = Path(__file__).parents[1]
    for path in sorted([*engine.rglob("*.py"), *engine.rglob("*.so")]):
        checksum.update(path.read_bytes())
    return checksum.hexdigest()


# Taken at import, since the files may be upgraded during a long download.
_CODE_DIGEST = _code_digest()
