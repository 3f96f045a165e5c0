"""Feeds a file's requests through an engine, and gives the exit code."""

import signal
import sys
from contextlib import closing
from typing import Any

from tqdm import tqdm

from ....engine.config.options import Options, parse_options
from ....engine.config.validation.schema import parse_json
from ....models.errors import StartupError
from ..exit_codes import DONE, FOUND_FAULT, INTERRUPTED
from ..prompt_file import read_prompts
from .settings import CaptureSettings


def _parse(given: dict[str, Any]) -> tuple[CaptureSettings, Options]:
    settings = CaptureSettings.parse({name: given.pop(name) for name in CaptureSettings.model_fields if name in given})
    try:
        capture = parse_json(given.get("save_hidden_states_config") or {})
    except ValueError as error:
        raise StartupError(f"option save_hidden_states_config: {error}") from None
    if isinstance(capture, dict):
        if ("output_directory" in capture) == (settings.output_directory is not None):
            raise StartupError("option output_directory: give it once, as a flag or in save_hidden_states_config.")
        capture = {"output_directory": settings.output_directory, **capture}
    return settings, parse_options(given | {"save_hidden_states_config": capture})


def run_capture(given: dict[str, Any]) -> int:
    settings, options = _parse(given)
    # Before torch is imported, so that a bad file is told at once.
    items = read_prompts(settings.prompts)
    from ....engine.offline.server_options import refuse_server_options
    from ....engine.startup.resolve import resolve
    from .jobs import Requester, jobs_of
    from .run import CaptureRun

    refuse_server_options(options, "`outrider capture`")
    config = resolve(options)
    run = CaptureRun(config, Requester(config, settings), list(jobs_of(items)))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.interrupt())
    with closing(run), tqdm(total=len(run.jobs), initial=run.num_earlier, unit="record", smoothing=0) as progress:
        run.run(progress)
    num_missing = len(run.missing())
    num_saved = len(run.jobs) - num_missing
    print(
        f"{run.directory!r} holds {num_saved} of the file's {len(run.jobs)} records; "
        f"{num_saved - run.num_earlier} are new."
    )
    if num_missing:
        cause = run.failure or ("it was interrupted" if run.is_interrupted else "see the lines named above")
        print(f"outrider: {num_missing} are missing: {cause}. The same command goes on from here.", file=sys.stderr)
    return DONE if not num_missing else INTERRUPTED if run.is_interrupted else FOUND_FAULT
