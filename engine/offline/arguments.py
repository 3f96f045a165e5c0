"""`LLM`'s options as the flags of a user's own script."""

import argparse
import sys
from typing import Any, Self, get_args

from ..config.options import Options
from .server_options import SERVER_OPTIONS

_FIELDS = {name: field for name, field in Options.model_fields.items() if name not in SERVER_OPTIONS}
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores in a flag for dashes."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = []
        for word in sys.argv[1:] if args is None else args:
            flag, equals, value = word.partition("=")
            dashed = flag.replace("_", "-")
            words.append(dashed + equals + value if dashed in self._option_string_actions else word)
        return super().parse_known_args(words, namespace)


class EngineArgs(argparse.Namespace):
    """Options by name, for `LLM.from_engine_args`. `LLM` checks them."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("engine options")
        for name, field in _FIELDS.items():
            flags = ["--" + name.replace("_", "-"), *_SHORT_FLAGS.get(name, ())]
            kinds = (field.annotation, *get_args(field.annotation))
            settings: dict[str, Any] = {"help": field.description}
            if not field.is_required():
                settings["default"] = field.get_default()
            if bool in kinds:
                group.add_argument(*flags, action=argparse.BooleanOptionalAction, **settings)
            else:
                group.add_argument(*flags, type=_number_or_text if {int, float} & {*kinds} else str, **settings)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in _FIELDS})


def _number_or_text(text: str) -> int | float | str:
    """The schema also reads such lengths as `4k`."""
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text
