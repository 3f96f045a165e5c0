"""`outrider check MODEL [serve's flags]`."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....engine.config.validation.problems import Problems
from ..exit_codes import DONE, FOUND_FAULT
from ..flags import read_flags
from ..launch import read_launch
from .plan import make_plan
from .report import as_text, figures
from .settings import CheckSettings


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.texts[record.getMessage()] = None


@contextmanager
def _collecting_warnings() -> Iterator[_Notes]:
    logger, notes = logging.getLogger(__name__.partition(".")[0]), _Notes()
    logger.addHandler(notes)
    try:
        yield notes
    finally:
        logger.removeHandler(notes)


def run_check(argv: list[str]) -> int:
    problems, plan = Problems(), None
    with _collecting_warnings() as notes:
        given = read_flags(argv, problems)
        own = {name: given.pop(name) for name in ("gpu_memory_gib", "json") if name in given}
        settings = CheckSettings.parse_leniently(own, problems)
        assert settings is not None  # every setting has a default
        if options := read_launch(given, problems).options:
            plan = make_plan(options, settings.gpu_memory_gib, problems)
    known: dict[str, Any] = figures(plan) if plan else {"weights_gib_per_rank": None, "kv_cache_tokens": None}
    if settings.as_json:
        verdict = {"ok": not problems.found, "problems": problems.found, "warnings": list(notes.texts)}
        print(json.dumps(verdict | known, indent=2))
    else:
        for line in (*(f"warning: {text}" for text in notes.texts), *problems.found):
            print(f"outrider: {line}", file=sys.stderr)
        if not problems.found:
            print(as_text(known))
    return FOUND_FAULT if problems.found else DONE
