"""The weight cache's folder: its entries, their locks, and eviction. It needs no torch.

An entry is NAME.weights, which is NAME.partial until it is whole, and NAME.lock. There are two
locks, both `flock`s, so a process that dies leaves neither behind:

- The entry's lock, on NAME.lock, is exclusive. Its holder alone may check, build or delete it.
- A shared lock on the file itself means that it is in use: mapped, or being written.

Invariants:
- A file is written once, under another name, and is then only ever unlinked. A mapping of it
  therefore never changes or ends early.
- Eviction takes the entries that were opened longest ago, and never one that is locked or in use.
- Only this user's regular files with an entry's name are counted, mapped or evicted.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...common.progress import format_bytes
from .file import DamagedFile

log = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"((?:[0-9a-f]{16}-){2}[0-9a-f]{16})\.(weights|partial|lock)")
_OPEN = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK  # NFS locks only files that are open to write
_DISK_RESERVE_BYTES = 1 << 30  # stays free, or a twentieth of a small disk
_LEAST_OF_ESTIMATE = 0.9  # a model's files may be this much of its estimated size
_POLL_SECONDS, _WAIT_LOG_SECONDS = 0.02, 10.0
_STUCK_SECONDS = 120.0  # without a sign of life from a lock's holder


class EntryName(NamedTuple):
    """Three digests, of 16 hex digits each."""

    model: str  # the checkpoint's folder and the flags, which a supervisor knows too
    part: str  # which of its weights, in which layout
    version: str  # the checkpoint's files, and the code that packed them

    def __str__(self) -> str:
        return "-".join(self)


class EntryUse(NamedTuple):
    opened_at: int
    name: EntryName
    size: int
    in_use: bool
    whole: bool


class CacheEntry:
    """An entry whose lock this process holds."""

    def __init__(self, stem: Path, lock: int) -> None:
        self.path, self._partial = stem.with_suffix(".weights"), stem.with_suffix(".partial")
        self._lock = lock

    def touch(self) -> None:
        """Marks it as recently used, and shows those who wait that its holder is at work."""
        os.utime(self._lock)

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[int, bool]]:
        """Yields the file, locked as in use, and whether its bytes need verifying.

        They do not if the process that uses it now has verified it, and nothing has touched it
        since. A block that ends normally vouches for it in the same way. Raises FileNotFoundError
        or DamagedFile.
        """
        if not _is_own(self.path.lstat()):
            raise DamagedFile("it is not a file of this user's")
        with _opened(self.path) as file:
            if not _is_own(status := os.fstat(file)):
                raise DamagedFile("it was replaced")
            if status.st_mode & 0o077:
                os.fchmod(file, 0o600)
                status = os.fstat(file)
            stamp = f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode().ljust(64)
            vouched = not _try_lock(file) and os.pread(self._lock, len(stamp), 0) == stamp
            fcntl.flock(file, fcntl.LOCK_SH)
            yield file, not vouched
            with contextlib.suppress(OSError):  # on a full disk, the next process verifies again
                os.pwrite(self._lock, stamp, 0)

    @contextlib.contextmanager
    def created(self) -> Iterator[int]:
        """Yields an empty file, which becomes the entry's if the block ends normally."""
        self._partial.unlink(missing_ok=True)
        try:
            with _opened(self._partial, os.O_CREAT | os.O_EXCL) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                yield file
                self._partial.replace(self.path)
        finally:
            self._partial.unlink(missing_ok=True)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        self._partial.unlink(missing_ok=True)


class CacheFolder:
    """Any method may raise OSError."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self.limit = path, limit

    def prepare(self) -> None:
        """Makes the folder, and checks that files can be made and locked in it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if not _is_own(os.fstat(file.fileno())):
                raise OSError(errno.EPERM, "its files would belong to another user")

    def entries(self) -> list[EntryUse]:
        """Returns the entries, least recently used first."""
        stems = {match[1] for match in map(_FILE_NAME.fullmatch, os.listdir(self.path)) if match}
        return sorted(filter(None, map(self._describe, stems)))

    def check_fits(self, size: int, model: str) -> None:
        """Raises OSError unless `size` bytes of this model fit beside the others in use."""
        entries = self.entries()
        cached = sum(each.size for each in entries if each.whole and each.name.model == model)
        if size <= self.limit and cached >= _LEAST_OF_ESTIMATE * size:
            return  # nothing needs writing, however full the disk is
        kept = sum(each.size for each in entries if each.in_use and each.name.model != model)
        self._check_room(size, kept, self._capacity(entries))

    def make_room(self, size: int) -> None:
        """Evicts entries until `size` more bytes fit, or raises OSError.

        With nothing to write, a full disk evicts nothing: it may be what a worker maps next.
        """
        entries = self.entries()
        capacity = self._capacity(entries) if size else self.limit
        total = sum(each.size for each in entries)
        for each in entries:
            if total + size > capacity and self._evict(each):
                total -= each.size
        self._check_room(size, total, capacity)

    def tidy(self, current: EntryName) -> None:
        """Evicts the model's entries of other versions, and whatever killed writers have left."""
        for each in self.entries():
            stale = each.name.model == current.model and each.name.version != current.version
            if stale or (not each.whole and each.name != current):
                self._evict(each)

    @contextlib.contextmanager
    def locked(self, name: EntryName, wait: bool) -> Iterator[CacheEntry]:
        """Raises BlockingIOError if another process has the lock, or has stopped while it did."""
        stem = self.path / str(name)
        path = stem.with_suffix(".lock")
        while True:
            with _opened(path, os.O_CREAT) as lock:
                if not _is_own(os.fstat(lock)):
                    raise OSError(errno.EPERM, f"{path.name} is not a file of this user's")
                if not _try_lock(lock):
                    if not wait:
                        raise BlockingIOError(errno.EAGAIN, "another worker has the entry")
                    _wait_for(lambda: _try_lock(lock), lambda: os.fstat(lock).st_mtime_ns)
                if not os.fstat(lock).st_nlink:  # its last holder deleted the entry
                    continue
                entry = CacheEntry(stem, lock)
                try:
                    yield entry
                finally:
                    if not os.path.lexists(entry.path):
                        entry.delete()
                        path.unlink(missing_ok=True)
                return

    def _describe(self, stem: str) -> EntryUse | None:
        found: dict[str, os.stat_result] = {}
        in_use = False
        for suffix in ("lock", "partial", "weights"):
            path = self.path / f"{stem}.{suffix}"
            with contextlib.suppress(FileNotFoundError):
                if _is_own(status := path.lstat()):
                    found[suffix] = status
                    in_use |= suffix != "lock" and _is_in_use(path)
        if not found:
            return None
        opened_at = max(status.st_mtime_ns for status in found.values())
        size = sum(status.st_size for status in found.values())
        return EntryUse(opened_at, EntryName(*stem.split("-")), size, in_use, "weights" in found)

    def _evict(self, use: EntryUse) -> bool:
        if use.in_use:
            return False
        try:
            with self.locked(use.name, wait=False) as entry:
                if (now := self._describe(str(use.name))) and now.in_use:
                    return False
                entry.delete()
        except OSError:
            return False
        log.debug("evicted %s, of %s", entry.path, format_bytes(use.size))
        return True

    def _capacity(self, entries: list[EntryUse]) -> int:
        """Returns what the entries may take: the limit, or less if the disk has less."""
        disk = shutil.disk_usage(self.path)
        spare = disk.free - min(_DISK_RESERVE_BYTES, disk.total // 20)
        return min(self.limit, spare + sum(each.size for each in entries))

    def _check_room(self, size: int, kept: int, capacity: int) -> None:
        if size + kept > capacity:
            bound = "--weight-cache-size allows" if capacity == self.limit else "its disk has"
            beside = f" beside {format_bytes(kept)} in use" if kept else ""
            raise OSError(
                errno.ENOSPC,
                f"{format_bytes(size)}{beside} is more than "
                f"the {format_bytes(max(capacity, 0))} that {bound}",
            )


def digest(*values: object) -> str:
    """Returns a digest of JSON values, for an `EntryName`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def warn_unshared(folder: CacheFolder, error: OSError) -> None:
    log.warning(
        "the weight cache in %s cannot be used, so each worker packs a copy of its own: %s",
        folder.path,
        error.strerror or error,
    )


def _wait_for(acquire: Callable[[], bool], sign_of_life: Callable[[], int]) -> None:
    """Silent polls are counted, not timed, since this process may have been frozen too."""
    last, silent, logged_at = sign_of_life(), 0, time.monotonic() - _WAIT_LOG_SECONDS + 1
    while not acquire():
        now = sign_of_life()
        last, silent = now, silent + 1 if now == last else 0
        if silent * _POLL_SECONDS > _STUCK_SECONDS:
            raise BlockingIOError(errno.EAGAIN, "the worker that is packing them has stopped")
        if time.monotonic() - logged_at > _WAIT_LOG_SECONDS:
            log.info("waiting for another worker that is loading the same weights")
            logged_at = time.monotonic()
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    file = os.open(path, _OPEN | flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_in_use(path: Path) -> bool:
    with _opened(path) as file:
        return not _try_lock(file)
