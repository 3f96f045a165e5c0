"""Checks the options as far as is possible without a model and without torch."""

import os
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser

from ...models.errors import StartupError
from ..config.options import Options
from ..config.validation.problems import Problems
from ..text.reasoning import marker_texts


class _GenerationTag(Extension):
    """transformers adds this one to Jinja."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def check_without_model(options: Options, problems: Problems) -> None:
    if options.kv_transfer_config:
        with problems.recording():
            options.kv_transfer_config.require_library()
    if "reasoning_parser" not in problems.dropped:
        with problems.recording():
            marker_texts(options)
    if options.chat_template:
        with problems.recording():
            read_chat_template(options.chat_template)


def read_chat_template(template: str) -> str:
    """The option holds a template, or the path of one."""
    if os.path.isfile(template):
        try:
            template = Path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"chat_template {template!r} cannot be read ({error}). Save it as UTF-8.") from None
    elif "{" not in template:
        raise StartupError(f"chat_template {template!r} is neither a file nor a Jinja template. Check the path.")
    try:
        Environment(extensions=["jinja2.ext.loopcontrols", _GenerationTag]).compile(template)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template is invalid at line {error.lineno}: {error} Correct it.") from None
    return template
