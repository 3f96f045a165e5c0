"""Command-line flags, made from each command's schema."""

import argparse
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ..engine.config.options import Options, parse_json
from ..engine.config.schema import Schema
from ..models.errors import StartupError
from .bench.settings import BenchSettings
from .capture.settings import CaptureSettings
from .soak.settings import SoakSettings

_SCHEMAS: dict[str, tuple[type[Schema], ...]] = {
    "serve": (Options,),
    "soak": (SoakSettings,),
    "capture": (Options, CaptureSettings),
    "bench": (Options, BenchSettings),
}
_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-dp": "--data-parallel-size", "-pp": "--pipeline-parallel-size"}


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
        if field.is_required():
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
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", default=8000, type=int, help="the port to listen on (default: 8000)")
    _add_command(commands, "soak", "check a running server under mixed traffic and faults")
    _add_command(commands, "capture", "save a model's hidden states for a file of prompts")
    _add_command(commands, "bench", "compare speculation on and off for a file of prompts")
    return parser


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The command's options by name; `serve` also has `host` and `port`. Values are left for the schema to check."""
    parser = _parser()
    command = argv[0] if argv else ""
    names = [*_fields(command), *("host", "port") * (command == "serve")]
    known: list[str] = []
    # Dotted keys, and flags that the schema will explain: (name, key inside it, value).
    others: list[tuple[str, str, Any]] = []
    words = list(argv)
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag)
        if not flag.startswith("--"):
            known.append(word)
            continue
        dotted_name, _, key = flag[2:].partition(".")
        name = dotted_name.replace("-", "_")
        if not key and name.removeprefix("no_") in (*names, "help"):
            known.append(flag.replace("_", "-") + equals + value)
        elif equals or (words and not words[0].startswith("--") and words[0] not in _SHORT_FLAGS):
            others.append((name, key, _json_or_text(value if equals else words.pop(0))))
        else:
            others.append((name.removeprefix("no_"), key, not name.startswith("no_")))

    given = vars(parser.parse_args(known))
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
