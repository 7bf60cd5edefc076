"""Decides each setting of a command from all that was written for it.

The command line wins over the environment, and that over the config file. An entry that is not used
gets a warning or stops the start, unless it is overridden or is for another command: one file and
one environment may serve them all. Every problem is reported at once.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...common.errors import StartupError
from . import sources, vllm
from .setting import Setting, flag_name, read_switch
from .sources import ENV_PREFIX, Entry

CONFIG = Setting(
    "config", Path | None, None, {"help": "A YAML file of `flag: value` lines.", "guarded": True}
)
_UNEXPANDED = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z][A-Z0-9]*(_[A-Z0-9]+)*")


@dataclass(frozen=True)
class Resolved:
    values: dict[str, Any]  # by setting, for typer to convert and to check against its range
    origins: dict[str, str]
    warnings: list[str]


class Resolver:
    """Resolves one run of `command`. `commands` has the settings of every command."""

    def __init__(self, command: str, commands: Mapping[str, Sequence[Setting]]) -> None:
        self._command = command
        self._own = _by_name(commands[command])
        self._all = {name: _by_name(settings) for name, settings in commands.items()}
        self._is_server = "host" in self._own
        self._chosen: dict[str, Entry] = {}
        self._unknown_variables: list[Entry] = []
        self._problems: list[str] = []
        self._warnings: list[str] = []

    def resolve(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Resolved:
        """Raises StartupError."""
        positional = next((setting for setting in self._own.values() if setting.argument), None)
        self._add(sources.read_command_line(arguments, positional, self._is_switch))
        self._add(sources.read_environment(environment))
        if (config := self._chosen.get(CONFIG.name)) and not _is_empty(config):
            entries = sources.read_config(path := Path(config.values[0]).expanduser())
            if not entries:
                self._warnings.append(f"the config file {path} sets nothing")
            self._add(entries)
        if self._is_server:
            self._warn_of_vllm_variables(environment)
        for entry in self._unknown_variables:
            self._unknown_variable(entry)

        values = {name: self._value(entry) for name, entry in self._chosen.items()}
        if len(self._problems) > 1:
            heading = f"{len(self._problems)} settings cannot be used:"
            raise StartupError("\n  ".join([heading, *self._problems]))
        if self._problems:
            raise StartupError(self._problems[0])
        origins = {name: entry.where for name, entry in self._chosen.items()}
        return Resolved(values, origins, self._warnings)

    def _is_switch(self, name: str) -> bool:
        if setting := self._own.get(name):
            return setting.kind is bool
        flag = _vllm_flag(name)
        return flag is not None and flag.switch

    def _add(self, entries: Sequence[Entry]) -> None:
        """Takes one source's entries, for the settings that no earlier source has decided."""
        found: dict[str, Entry] = {}
        for entry in entries:
            if (setting := self._own.get(entry.name)) is None:
                self._foreign(entry)
            elif setting is CONFIG and entry.source == "file":
                self._problems.append(f"{entry.where}: one config file cannot name another")
            elif _is_empty(entry) and self._can_skip(setting, entry):
                self._warnings.append(f"{entry.where} is empty, and is ignored")
            elif setting.name in found:
                found[setting.name] = self._repeated(setting, found[setting.name], entry)
            else:
                found[setting.name] = entry
        self._chosen = found | self._chosen

    def _can_skip(self, setting: Setting, empty: Entry) -> bool:
        if setting.guarded or (setting.repeatable and not empty.values):
            return False
        is_text = setting.annotation == str | None or "phrases" in setting.metadata
        return empty.source != "flag" or (bool(empty.values) and is_text)

    def _repeated(self, setting: Setting, first: Entry, second: Entry) -> Entry:
        if second.source == "flag" and setting.repeatable:
            return replace(first, values=first.values + second.values)
        if second.source != "flag" or setting.argument:
            self._problems.append(f"{second.where} is set twice (see {first.where})")
        elif setting.guarded:
            self._warnings.append(f"{second.where} is given twice, and only the last is used")
        return second

    def _value(self, entry: Entry) -> Any:
        setting = self._own[entry.name]
        try:
            if entry.source == "flag" and not entry.values:
                raise ValueError("needs a value")
            if _is_empty(entry) and not setting.repeatable:
                raise ValueError("is empty; give it a value, or leave it out")
            if entry.mapping and setting.metadata.get("metavar") != "JSON":
                raise ValueError("takes a value or a list of values")
            value = setting.read(entry.values)
        except ValueError as error:
            self._problems.append(f"{entry.where} {error}")
            return None
        if setting.name == "quantization" and value is None:
            self._warnings.append(
                f"{entry.where} {entry.values[0]} is ignored: the checkpoint gives its own format, "
                "and an unquantized one is served as it is"
            )
        if setting.secret and _UNEXPANDED.fullmatch(str(value)):
            self._warnings.append(f"{entry.where} looks like a variable that nothing expanded")
        if (
            isinstance(value, list)
            and entry.source == "variable"
            and "phrases" not in setting.metadata
        ):
            return [word for item in value for word in item.split()]
        return value if entry.name in setting.names else not value

    def _foreign(self, entry: Entry) -> None:
        """Deals with an entry that is not one of this command's settings."""
        owners = [command for command, settings in self._all.items() if entry.name in settings]
        flag = _vllm_flag(entry.name)
        is_for_a_server = any("host" in self._all[command] for command in owners)
        if entry.source != "flag" and (
            is_for_a_server or (not self._is_server and (owners or flag))
        ):
            return
        if flag and self._is_server:
            self._from_vllm(entry, flag)
        elif owners and entry.source != "flag":
            self._warnings.append(f"{entry.where} is for `warmturn {owners[0]}`, and is ignored")
        elif owners:
            self._problems.append(
                f"{entry.where} is a flag of {', '.join(owners)}, not of {self._command}"
            )
        elif entry.source == "variable":
            self._unknown_variables.append(entry)
        else:
            self._problems.append(f"{entry.where} is not a flag{self._hint(entry)}")

    def _from_vllm(self, entry: Entry, flag: vllm.VllmFlag) -> None:
        value = " ".join(entry.values).strip().lower()
        if flag.switch and value:
            try:
                value = str(read_switch(value) != entry.name.startswith("no_")).lower()
            except ValueError as error:
                self._problems.append(f"{entry.where} {error}")
                return
        if flag.harmless is None or value in flag.harmless:
            self._warnings.append(f"{entry.where} is vLLM's, and is ignored: {flag.difference}")
        else:
            self._problems.append(f"{entry.where} is vLLM's, and is unsupported: {flag.difference}")

    def _warn_of_vllm_variables(self, environment: Mapping[str, str]) -> None:
        name = vllm.API_KEY_VARIABLE
        if name in environment and "api_key" in self._own and "api_key" not in self._chosen:
            self._warnings.append(
                f"{name} is ignored, so no key is needed; set {ENV_PREFIX}API_KEY"
            )
        if others := sorted(n for n in environment if n.startswith("VLLM_") and n != name):
            self._warnings.append(f"vLLM's variables are ignored: {', '.join(others)}")

    def _unknown_variable(self, entry: Entry) -> None:
        """Other programs set variables too, so only a near miss of a guarded setting is fatal."""
        written = entry.where.upper().partition("_")[2].lower()
        for name in difflib.get_close_matches(written, self._own, 1, 0.8) or [
            name for name, setting in self._own.items() if setting.secret and name in written
        ]:
            setting = self._own[name]
            if setting.guarded and setting.name not in self._chosen:
                hint = f"did you mean {ENV_PREFIX}{name.upper()}?"
                self._problems.append(f"{entry.where} is not a setting ({hint})")
                return
        self._warnings.append(f"{entry.where} is not a setting, and is ignored{self._hint(entry)}")

    def _hint(self, entry: Entry) -> str:
        shared = [] if entry.source == "flag" else list(self._all.values())
        names = {name for known in (self._own, *shared) for name in known}
        if self._is_server:
            names |= {name for name, flag in vllm.FLAGS.items() if flag.harmless is None}
        longer = [name for name in names if name.startswith(entry.name)]  # vLLM takes a prefix
        close = longer if len(longer) == 1 else difflib.get_close_matches(entry.name, names, 1, 0.7)
        if not close:
            return ""
        spellings = {
            "flag": flag_name(close[0]),
            "variable": ENV_PREFIX + close[0].upper(),
            "file": repr(flag_name(close[0])[2:]),
        }
        return f" (did you mean {spellings[entry.source]}?)"


def _by_name(settings: Sequence[Setting]) -> dict[str, Setting]:
    """The settings by each of their names, which for a switch include `no_NAME`."""
    plain = {name: setting for setting in settings for name in setting.names}
    return plain | {f"no_{name}": each for name, each in plain.items() if each.kind is bool}


def _vllm_flag(name: str) -> vllm.VllmFlag | None:
    negated = vllm.FLAGS.get(name.removeprefix("no_"))
    return negated if negated and negated.switch else vllm.FLAGS.get(name.partition(".")[0])


def _is_empty(entry: Entry) -> bool:
    return not "".join(entry.values).strip()
