"""Reads a command line. argparse would stop at the first mistake, and knows neither dotted keys nor vLLM's flags."""

import re
from collections import deque
from typing import Any, NamedTuple, get_origin

from ...engine.config.options import SWITCHES, switches_of
from ...engine.config.validation.problems import Problems
from ...engine.config.validation.schema import FromJson, decoded
from ...engine.config.validation.suggestions import closest_name
from ...engine.config.vllm_names import TUNING_LISTS
from ...models.errors import StartupError
from ..api.server.settings import ListenSettings
from .commands import COMMANDS, SHORT_FLAGS, Command
from .config_file import read_config_file

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
# Such as -tp2, -O3 and -sc.method=ngram. vLLM also takes these after two dashes.
_SHORT_FLAG = re.compile(r"--?([A-Za-z]+)([.=\d].*)?", re.DOTALL)
_OWN_SWITCHES = ("help", "version", "json")


class _Flag(NamedTuple):
    name: str
    key: str  # inside a JSON option, with dots
    value: str | None  # after "="


def _split(word: str) -> _Flag:
    if (short := _SHORT_FLAG.fullmatch(word)) and short[1] in SHORT_FLAGS:
        rest = short[2] or ""
        word = SHORT_FLAGS[short[1]] + "=" * rest[:1].isdigit() + rest
    flag, equals, value = word.lstrip("-").partition("=")
    name, _, key = flag.partition(".")
    return _Flag(name.replace("-", "_"), key, value if equals else None)


def has_flag(argv: list[str], name: str) -> bool:
    return any(_FLAG.fullmatch(word) and _split(word) == (name, "", None) for word in argv)


def find_command(argv: list[str]) -> Command:
    if argv and argv[0] in COMMANDS:
        return COMMANDS[argv[0]]
    meant = closest_name(argv[0], COMMANDS) if argv else None
    advice = f"Did you mean {meant}?" if meant else f"Use one of {', '.join(COMMANDS)}."
    cause = f"{argv[0]!r} is no command" if argv else "COMMAND is required"
    raise StartupError(f"{cause}. {advice} See `outrider --help`.")


class _Reader:
    def __init__(self, argv: list[str], problems: Problems) -> None:
        self._command, self._problems = find_command(argv), problems
        self._see_help = f"See `outrider {argv[0]} --help`."
        self._fields = self._command.fields
        self._switches = SWITCHES.union(_OWN_SWITCHES, *map(switches_of, self._command.schemas))
        self._words = deque(argv[1:])
        self._arguments: list[str] = []
        self._given: dict[str, Any] = {}
        self._keys: list[tuple[str, Any]] = []  # dotted, with their values

    def read(self) -> dict[str, Any]:
        while self._words:
            word = self._words.popleft()
            if word == "--":
                self._arguments += self._words
                break
            if _FLAG.fullmatch(word):
                self._read_flag(_split(word))
            else:
                self._arguments.append(word)
        self._place_arguments()
        if self._command.is_a_launch:
            self._add_file_and_address()
        for path, value in self._keys:
            with self._problems.recording():
                _set_key(self._given, path, value)
        for name in self._command.arguments:
            # A file that could not be read may hold it.
            if name not in self._given and "config" not in self._problems.dropped:
                self._problems.add(f"{name.upper()} is required. {self._see_help}")
            if name not in self._given:
                self._problems.dropped.add(name)
        return self._given

    def _has_value(self) -> bool:
        return bool(self._words) and self._words[0] != "--" and not _FLAG.fullmatch(self._words[0])

    def _read_flag(self, flag: _Flag) -> None:
        name, key, value = flag
        if not key and (switch := name.removeprefix("no_")) in self._switches:
            if value is None:
                self._given[switch] = name == switch
            else:
                self._given[name] = decoded(value.lower())
            return
        field, values = self._fields.get(name), [] if value is None else [value]
        is_ours = field is not None or (name == "config" and self._command.is_a_launch)
        is_list = name in TUNING_LISTS or (field is not None and get_origin(field.annotation) is list)
        # Once the arguments are there, further words can only belong to a flag that we do not know.
        takes_all = is_list or (not is_ours and len(self._arguments) >= len(self._command.arguments))
        while self._has_value() and (not values or (takes_all and value is None and not key)):
            values.append(self._words.popleft())
        if key:
            self._keys.append((f"{name}.{key}", decoded(values[0]) if values else True))
        elif not is_ours:
            self._given[name] = decoded(values[0]) if values else True
        elif not values:
            self._problems.add(f"option {name}: it needs a value. {self._see_help}")
            self._problems.dropped.add(name)
        elif is_list and not (field and FromJson in field.metadata and values[0].lstrip().startswith("[")):
            self._given[name] = values
        else:
            self._given[name] = " ".join(values)

    def _place_arguments(self) -> None:
        names = self._command.arguments
        for name, value in zip(names, self._arguments, strict=False):
            if self._given.setdefault(name, value) != value:
                self._problems.add(f"{name.upper()} and --{name.replace('_', '-')} differ. Keep one.")
        if extra := self._arguments[len(names) :]:
            self._problems.add(f"unrecognised arguments: {' '.join(extra)[:200]!r}. {self._see_help}")

    def _add_file_and_address(self) -> None:
        from_file: dict[str, Any] | None = None if "config" in self._given else {}
        if from_file is None:
            with self._problems.recording():
                from_file = read_config_file(self._given.pop("config"))
        if from_file is None:
            self._problems.dropped.add("config")
        address = {name: ListenSettings.model_fields[name].default for name in ("host", "port")}
        dotted = {name: value for name, value in (from_file or {}).items() if "." in name}
        plain = {name: value for name, value in (from_file or {}).items() if name not in dotted}
        # A flag for a whole JSON option replaces the file's keys of it too.
        self._keys[:0] = [(path, value) for path, value in dotted.items() if path.split(".")[0] not in self._given]
        self._given = address | plain | self._given


def _set_key(given: dict[str, Any], path: str, value: Any) -> None:
    *outer_keys, last_key = path.split(".")
    place = given
    for step in outer_keys:
        place[step] = decoded(place.get(step, {}))
        place = place[step]
        if not isinstance(place, dict):
            raise StartupError(f"option {outer_keys[0]}: {step} is not a JSON object, so it has no key {last_key}.")
    place[last_key] = value


def read_flags(argv: list[str], problems: Problems) -> dict[str, Any]:
    """The command's options by name; a launch always has `host` and `port`. The schemas check the values."""
    return _Reader(argv, problems).read()


def parse_flags(argv: list[str]) -> dict[str, Any]:
    given = read_flags(argv, problems := Problems())
    problems.raise_if_any()
    return given
