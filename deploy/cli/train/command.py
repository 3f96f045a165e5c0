"""Turns the flags into options with `online_training`, runs the file, and gives the exit code."""

import signal
import sys
from contextlib import closing
from typing import Any

from ....engine.config.engine_config import DEFAULT_NUM_SEQS
from ....engine.config.options import Options, parse_options
from ....engine.config.validation.schema import parse_json
from ....engine.config.vllm_options import move_key_flags
from ....models.errors import StartupError
from ..capture.settings import CaptureSettings
from ..exit_codes import DONE, FOUND_FAULT, INTERRUPTED
from ..prompt_file import read_prompts
from .settings import TrainSettings

# No client waits, so the answers and the training take turns, and every answer is kept.
_TIME_SHARE = 0.5


def _parse(given: dict[str, Any]) -> tuple[TrainSettings, Options]:
    settings = TrainSettings.parse({name: given.pop(name) for name in TrainSettings.model_fields if name in given})
    try:
        # Flags such as --spec-method cannot be combined with the speculative_config that is made here.
        move_key_flags(given)
        speculation = parse_json(given.get("speculative_config") or {})
    except ValueError as error:
        raise StartupError(f"option {getattr(error, 'field', 'speculative_config')}: {error}") from None
    if isinstance(speculation, dict) and isinstance(training := speculation.get("online_training") or {}, dict):
        if ("output_directory" in training) == (settings.output_directory is not None):
            raise StartupError(
                "option output_directory: give it once, as a flag or in speculative_config.online_training."
            )
        own: dict[str, Any] = {"output_directory": settings.output_directory, "max_recorded_requests": DEFAULT_NUM_SEQS}
        own |= {} if training.get("dedicated_gpu") else {"time_share": _TIME_SHARE}
        speculation = speculation | {"online_training": own | training}
    return settings, parse_options(given | {"speculative_config": speculation})


def run_train(given: dict[str, Any]) -> int:
    settings, options = _parse(given)
    # Before torch is imported, so that a bad file is told at once.
    items = read_prompts(settings.prompts)
    from ....engine.offline.server_options import refuse_server_options
    from ....engine.startup.resolve import resolve
    from ..capture.jobs import Requester, jobs_of
    from .run import TrainRun

    refuse_server_options(options, "`outrider train`")
    config = resolve(options)
    # A head learns the model's own words, so a conversation's last answer is always made anew.
    asked = CaptureSettings(**settings.model_dump(exclude={"minutes", "output_directory"}), regenerate=True)
    run = TrainRun(config, Requester(config, asked), list(jobs_of(items)))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.interrupt())
    with closing(run):
        run.run(settings.minutes)
    print(run.summary())
    if run.failure:
        print(f"outrider: {run.failure}", file=sys.stderr)
    return INTERRUPTED if run.is_interrupted else FOUND_FAULT if run.failure else DONE
