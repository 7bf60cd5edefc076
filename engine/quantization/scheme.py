"""How a checkpoint's config says that its matrices are quantized, and what they take in memory."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Method = Literal["fp8", "awq", "gptq", "gptq_v2", "compressed-int", "mxfp4", "nvfp4"]

GROUP_MULTIPLE = 16  # of the size of every group that kernels take
# What a config may call `model.` and the layers in it.
_TEXT_MODELS = ("model.", "model.language_model.", "language_model.model.", "backbone.")


class Grouping(NamedTuple):
    """The groups in which some of a matrix's columns are kept."""

    group: int | None  # None is one group of them all
    ordered: bool = False  # columns are sorted by their stored group, and each group is padded


@dataclass(frozen=True)
class Scheme:
    method: Method
    bits: int
    group: int | None  # this many inputs share a scale; None is a whole row or matrix
    block_rows: int = 1  # this many outputs share it too
    symmetric: bool = True
    act_order: bool = False  # a tensor gives each input's group

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))

    def is_kept(self, inputs: int) -> bool:
        """Returns whether kernels take it. Otherwise it is dequantized."""
        return self.groups(inputs) == 1 or (self.group or 0) % GROUP_MULTIPLE == 0

    def grouping(self, inputs: int, columns: range) -> Grouping:
        """Columns that start inside a group get smaller groups, which repeat the stored scales."""
        if self.group is None or self.group >= inputs:
            return Grouping(None)
        group = math.gcd(self.group, columns.start)
        if group % GROUP_MULTIPLE or (self.act_order and len(columns) < inputs):
            return Grouping(GROUP_MULTIPLE, ordered=True)
        return Grouping(group, self.act_order)

    def bits_per_weight(self, inputs: int, columns: range) -> float:
        """Of these columns in memory, with their scales, zero points and padding."""
        group, ordered = self.grouping(inputs, columns)
        scale_bits = 8 if self.method == "nvfp4" else 32 if self.block_rows > 1 else 16
        bits = self.bits + (scale_bits + (0 if self.symmetric else 8)) / (group or len(columns))
        if not ordered or len(columns) == inputs:
            return bits
        padded_groups = self.groups(inputs) if self.act_order else 2
        return bits * (1 + padded_groups * GROUP_MULTIPLE / 2 / len(columns))


class Rule(NamedTuple):
    """Modules with one of these names, or that match one of these patterns, have this scheme."""

    scheme: Scheme | None  # None leaves them unquantized
    patterns: tuple[re.Pattern[str], ...] = ()
    names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class QuantConfig:
    """The first rule that matches a module counts. An unquantized checkpoint has none."""

    rules: tuple[Rule, ...] = ()
    fp8_kv_scales: bool = True  # any KV scales were calibrated for FP8, and not for another type

    @cached_property
    def schemes(self) -> list[Scheme]:
        return [*dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme)]

    def scheme_of(self, module: str) -> Scheme | None:
        spellings = [module, f"language_model.{module}"]
        if module.startswith("model."):
            spellings = [prefix + module.removeprefix("model.") for prefix in _TEXT_MODELS]
        for scheme, patterns, names in self.rules:
            if not names.isdisjoint(spellings) or any(
                pattern.match(name) for pattern in patterns for name in spellings
            ):
                return scheme
        return None
