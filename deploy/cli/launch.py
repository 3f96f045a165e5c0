"""Reads the command line of `outrider serve` or `outrider check`, and collects all its problems."""

import os
from typing import Any, NamedTuple

from ...engine.config.api_keys import keys_in_force
from ...engine.config.options import Options
from ...engine.config.timeouts import ready_timeout_s
from ...engine.config.validation.problems import Problems
from ...engine.startup.preflight import check_without_model
from ..api.server.settings import ListenSettings
from .flags import read_flags

_NO_MODEL = "MODEL"


class Launch(NamedTuple):
    """Bad options are left at their defaults. None stands for too little to go on with."""

    options: Options | None
    listen: ListenSettings | None


def read_launch(given: dict[str, Any], problems: Problems) -> Launch:
    listening = {name: value for name, value in given.items() if name in ListenSettings.model_fields}
    others = {name: value for name, value in given.items() if name not in listening}
    # The other options are worth checking without a model too.
    options = Options.parse_leniently({"model": _NO_MODEL} | others, problems)
    listen = ListenSettings.parse_leniently(listening, problems)
    with problems.recording():
        ready_timeout_s()
    if options:
        # Without these it would be another drafter, with problems of its own.
        if problems.dropped & {"speculative_config.method", "speculative_config.model"}:
            options.speculative_config = None
        check_without_model(options, problems)
    if options and "api_key" not in problems.dropped:
        with problems.recording():
            keys_in_force(options.api_key)
    return Launch(options if "model" in given else None, listen)


def checked_launch(argv: list[str]) -> dict[str, Any]:
    """The options and listen settings of `serve` by name, free of vLLM's spellings."""
    problems = Problems()
    options, listen = read_launch(read_flags(argv, problems), problems)
    if options and listen and not problems.found:
        return options.model_dump(exclude_unset=True) | listen.model_dump(exclude_unset=True)
    # A model on this machine can be held against the remaining options too. One on the Hub is not worth the wait.
    if options and os.path.isdir(options.model):
        from .check.plan import outline_launch

        outline_launch(options, None, problems)
    raise problems.error()
