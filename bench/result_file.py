"""Writes and reads the JSON result."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson
from pydantic import ValidationError

from .errors import BenchError
from .output_file import is_device, write_output
from .result import FORMAT, FORMAT_VERSION, RequestRecord, Result
from .text_file import open_text


class ResultWriter:
    """Keeps requests on disk until the run ends, so that a long replay takes no more memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Beside the result, as the system's temporary folder may be memory.
        folder = None if is_device(path) else path.resolve().parent
        self._records = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._separator = b"\n"

    def keep(self, record: RequestRecord) -> None:
        try:
            self._records.write(self._separator + orjson.dumps(record))
        except OSError as error:
            raise BenchError(f"cannot write {self._path}: {error.strerror}") from error
        self._separator = b",\n"

    def write(self, result: Result) -> None:
        write_output(self._path, self._parts(result))

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._records.close()

    def _parts(self, result: Result) -> Iterator[bytes]:
        """One figure or request a line, for `head`, `grep` and `diff`."""
        values = {"format": FORMAT, "version": FORMAT_VERSION} | result.model_dump()
        yield b"{\n"
        for name, value in values.items():
            yield f'"{name}": {json.dumps(value)},\n'.encode()
        yield b'"records": ['
        self._records.seek(0)
        yield from self._records
        yield b"\n]}\n"


def read_result(path: Path) -> Result:
    with open_text(path) as file:
        text = file.read()
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise BenchError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise BenchError(f"{path} is not a result of `warmturn bench --json`")
    if str(values.get("version")).removesuffix(".0") != str(FORMAT_VERSION):
        raise BenchError(
            f"{path} has format version {values.get('version')}, and this release reads "
            f"version {FORMAT_VERSION}: upgrade warmturn"
        )
    try:
        return Result.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"])
        raise BenchError(f"{path}: '{where}': {first['msg'].lower()}") from error
