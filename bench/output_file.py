"""Writes a file whole or not at all, and finds out before a run whether it can."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .errors import BenchError


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path]) -> None:
    taken = [path.expanduser().resolve() for path in inputs]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise BenchError(f"cannot write {path}: this command already reads or writes it")
        taken.append(path.resolve())
        if path.is_dir():
            raise BenchError(f"cannot write {path}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise BenchError(f"cannot write {path}: it is read-only")
        try:
            if not is_device(path):
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise BenchError(f"cannot write {path}: {error.strerror}") from error


def is_device(path: Path) -> bool:
    """/dev/stdout or a pipe, which must be written to and not replaced."""
    return path == Path("/dev/stdout") or (path.exists() and not path.is_file())


def write_output(path: Path, parts: Iterable[bytes]) -> None:
    try:
        if is_device(path):
            with path.open("ab") as file:
                file.writelines(parts)
            return
        target = path.resolve()
        draft = target.with_name(f".warmturn-bench-{os.getpid()}")
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
