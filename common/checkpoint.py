"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its JSON files."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import StartupError
from .progress import ProgressLog

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    _INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    """Weights are fetched apart from the rest, so a model is refused before its long download."""

    name: str
    folder: Path
    on_hub: bool
    config: dict[str, Any]

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """The hub's `revision` is resolved once, to the commit that names `folder`."""
        folder = Path(model).expanduser()
        on_hub = not folder.is_dir()
        if on_hub:
            if folder.exists():
                raise StartupError(f"{model} is a file; give the checkpoint's folder")
            if not model or model.startswith((".", "/", "~")) or model.count("/") > 1:
                raise StartupError(f"there is no folder '{model}'")
            folder = _download(model, _SMALL_FILES, revision)
            if revision:
                log.info("%s at %s is commit %s", model, revision, folder.name)
        elif revision:
            log.warning("--revision is ignored, because %s is a folder", model)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json; it is not a Hugging Face checkpoint")
        return cls(model, folder, on_hub, _read_json(folder / "config.json"))

    @property
    def text_config(self) -> dict[str, Any]:
        """config.json, with a multimodal model's `text_config` over it."""
        text = self.config.get("text_config")
        given = text.items() if isinstance(text, dict) else ()
        return self.config | {key: value for key, value in given if value is not None}

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's contents, or nothing if the checkpoint has no such file."""
        path = self.folder / name
        return _read_json(path) if path.is_file() else {}

    def config_digest(self) -> str:
        incidental = {"_name_or_path", "transformers_version"}
        config = {key: value for key, value in self.config.items() if key not in incidental}
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        index = self.read_json(_INDEX)
        weight_map = index.get("weight_map") or {"": "model.safetensors"}
        if not isinstance(weight_map, dict):
            raise StartupError(f"{self.folder / _INDEX}: weight_map is not an object")
        names = sorted({str(name) for name in weight_map.values()})
        if self.on_hub and not all((self.folder / name).is_file() for name in names):
            log.info("downloading the weights of %s", self.name)
            progress = ProgressLog("downloading", self._missing_bytes(index, names))
            _download(self.name, names, self.folder.name, progress)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.name} has no {name}; only safetensors weights load")
        return [self.folder / name for name in names]

    def _missing_bytes(self, index: dict[str, Any], names: list[str]) -> int:
        """Returns 0 if the index does not say. The hub gives a file's size only as it begins."""
        match index:
            case {"metadata": {"total_size": int(total)}}:
                paths = (self.folder / name for name in names)
                return total - sum(path.stat().st_size for path in paths if path.is_file())
        return 0


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value


def _download(
    model: str, files: list[str], revision: str | None, progress: ProgressLog | None = None
) -> Path:
    # Imported here: a process that is given a folder need not pay for it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

    class Bar(tqdm):
        """It draws nothing. Of the hub's bars, the one for all the files' bytes goes to the log."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            name = options.get("name")
            self._logged = (
                options.get("unit") == "B" and name == "huggingface_hub.snapshot_download"
            )
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if progress and self._logged:
                progress.total = max(progress.total, self.total)
                progress.advance(int(n or 0))

    try:
        with disable_progress_bars():
            folder = snapshot_download(
                model, revision=revision, allow_patterns=files, tqdm_class=Bar
            )
            return Path(folder)
    except errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no branch, tag or commit '{revision}'") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"'{model}' is neither a folder nor a model on Hugging Face "
            "(for a private model, set HF_TOKEN)"
        ) from error
    except Exception as error:  # the hub client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        wanted = f"its revision '{revision}'" if revision else "it"
        raise StartupError(
            f"'{model}' is not a folder, and {wanted} cannot be downloaded from Hugging Face: "
            f"{cause}"
        ) from error
