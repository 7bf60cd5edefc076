"""A checked view of a checkpoint's config.json."""

import math
from typing import Any, NoReturn

from ..common.errors import StartupError


class HFConfig:
    """Typed access to config.json, or to an object in it. A null counts as absent.

    A key that is read without a default must be present.
    """

    def __init__(self, values: dict[str, Any], model: str) -> None:
        self.values = values
        self.model = model

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            self.invalid(f"{key} must be an integer of {least} or more, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.invalid(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        """Here a null is false, as it is in transformers."""
        if (value := self.values.get(key, default)) not in (True, False, None):
            self.invalid(f"{key} must be true or false, not {value!r}")
        return bool(value)

    def sequence(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key, []), list):
            self.invalid(f"{key} must be a list, not {value!r}")
        return value

    def section(self, key: str) -> "HFConfig":
        """An object in this one. An absent one is empty."""
        if not isinstance(value := self.get(key, {}), dict):
            self.invalid(f"{key} must be an object, not {value!r}")
        return HFConfig(value, self.model)

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        return HFConfig(defaults | self.values, self.model)

    def merged(self) -> "HFConfig":
        """A multimodal model's `text_config`, with what the outer config says of all its parts."""
        if (text := self.get("text_config")) is None:
            return self
        if not isinstance(text, dict):
            self.invalid("text_config must be an object")
        shared = (
            "tie_word_embeddings",
            "quantization_config",
            "quantization",
            "compression_config",
        )
        outer = {key: self.values[key] for key in shared if self.get(key) is not None}
        return HFConfig(text | outer, self.model)

    def one_of(self, key: str, *implemented: str) -> str:
        """Refuses any other value. The first is the default."""
        if (value := str(self.get(key, implemented[0]))) not in implemented:
            self.unsupported(f"{key} '{value}'")
        return value

    def invalid(self, problem: str) -> NoReturn:
        """The file is wrong."""
        raise StartupError(f"{self.model}: config.json: {problem}")

    def unsupported(self, feature: str) -> NoReturn:
        """The file is right, but the model would not be computed exactly."""
        raise StartupError(f"{self.model} uses {feature}, which Warmturn does not implement")
