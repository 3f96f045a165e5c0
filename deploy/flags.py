"""Command-line flags, made from each command's schema."""

import argparse
import re
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ..engine.config.options import Options, parse_json
from ..engine.config.schema import Schema
from ..engine.config.vllm_options import TUNING_LISTS, TUNING_SWITCHES
from ..models.errors import StartupError
from .bench.settings import BenchSettings
from .capture.settings import CaptureSettings
from .config_file import read_config_file
from .soak.settings import SoakSettings

_SCHEMAS: dict[str, tuple[type[Schema], ...]] = {
    "serve": (Options,),
    "soak": (SoakSettings,),
    "capture": (Options, CaptureSettings),
    "bench": (Options, BenchSettings),
}
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-q": "--quantization",
    "-O": "--optimization-level",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See `{self.prog} --help`.")


def _fields(command: str) -> dict[str, FieldInfo]:
    return {name: field for schema in _SCHEMAS.get(command, ()) for name, field in schema.model_fields.items()}


def _add_command(commands: Any, command: str, text: str) -> argparse.ArgumentParser:
    """The fields without a default are the command's arguments."""
    parser = commands.add_parser(command, help=text, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, field in _fields(command).items():
        flag, kind = "--" + name.replace("_", "-"), field.annotation
        text = f"{field.description} (default: {field.default})" if field.default else f"{field.description}"
        if name == "model" and command == "serve":
            parser.add_argument(name, metavar="MODEL", nargs="?", help=field.description)
            parser.add_argument(flag, dest="named_model", metavar="MODEL", help="in place of the argument")
        elif field.is_required():
            parser.add_argument(name, metavar=name.upper(), help=field.description)
        elif kind is bool or bool in get_args(kind):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif get_origin(kind) is list:
            parser.add_argument(flag, nargs="+", metavar="VALUE", help=text)
        else:
            choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else "VALUE"
            parser.add_argument(flag, metavar=choices, help=text)
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="outrider", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = _add_command(commands, "serve", "serve a model on this machine")
    serve.add_argument("--config", metavar="FILE", help="a YAML file of options, which flags override")
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, help="the port to listen on (default: 8000)")
    _add_command(commands, "soak", "check a running server under mixed traffic and faults")
    _add_command(commands, "capture", "save a model's hidden states for a file of prompts")
    _add_command(commands, "bench", "compare speculation on and off for a file of prompts")
    return parser


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _in_full(word: str) -> str:
    short, rest = re.split(r"(?=[.=\d]|$)", word, maxsplit=1)
    if short not in _SHORT_FLAGS:
        return word
    return _SHORT_FLAGS[short] + "=" * rest[:1].isdigit() + rest


def _starts_with_value(words: list[str]) -> bool:
    return bool(words) and not _in_full(words[0]).startswith("--")


def _with_file_and_defaults(given: dict[str, Any]) -> dict[str, Any]:
    if "named_model" in given and given.setdefault("model", given["named_model"]) != given.pop("named_model"):
        raise StartupError("MODEL and --model differ. Keep one.")
    from_file = read_config_file(given.pop("config")) if "config" in given else {}
    given = {"host": "127.0.0.1", "port": 8000} | from_file | given
    if "model" not in given:
        raise StartupError("MODEL is required. See `outrider serve --help`.")
    return given


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The command's options by name; `serve` also has `host` and `port`. Values are left for the schema to check."""
    parser = _parser()
    command = argv[0] if argv else ""
    names = [*_fields(command), *("host", "port", "config") * (command == "serve")]
    known: list[str] = []
    # Dotted keys, and flags that the schema will explain: (name, key inside it, value).
    others: list[tuple[str, str, Any]] = []
    words = list(argv)
    while words:
        flag, equals, value = (word := _in_full(words.pop(0))).partition("=")
        if not flag.startswith("--"):
            known.append(word)
            continue
        dotted_name, _, key = flag[2:].partition(".")
        name = dotted_name.replace("-", "_")
        if not key and name.removeprefix("no_") in (*names, "help"):
            known.append(flag.replace("_", "-") + equals + value)
        elif equals or (_starts_with_value(words) and name.removeprefix("no_") not in TUNING_SWITCHES):
            others.append((name, key, _json_or_text(value if equals else words.pop(0))))
            while name in TUNING_LISTS and _starts_with_value(words):
                words.pop(0)
        else:
            others.append((name.removeprefix("no_"), key, not name.startswith("no_")))

    given = vars(parser.parse_args(known))
    if command == "serve":
        given = _with_file_and_defaults(given)
    for name, key, value in others:
        if not key:
            given[name] = value
            continue
        *outer_keys, last_key = key.split(".")
        place = given
        for step in (name, *outer_keys):
            place[step] = _json_or_text(place.get(step, {}))
            place = place[step]
            if not isinstance(place, dict):
                raise StartupError(f"option {name}: {step} is not a JSON object, so it has no key {last_key}.")
        place[last_key] = value
    return given
