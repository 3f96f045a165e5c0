"""Where a replica's hang reports go: its log, a folder, and memory."""

import json
import logging
import os
from collections import deque
from datetime import datetime
from pathlib import Path

from ...models.errors import StartupError
from ..config.options import WatchdogOptions
from .report import Report

_KEPT_REPORTS = 32
_KINDS = ("died", "raised", "diverged", "disconnected", "suspended", "stalled")


def report_folder(options: WatchdogOptions) -> Path:
    """A folder that the user named is checked now, and not at the first hang."""
    if options.dump_dir is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider", "hangs")
    try:
        os.makedirs(options.dump_dir, exist_ok=True)
        if not os.access(options.dump_dir, os.W_OK):
            raise PermissionError("it is not writable")
    except (OSError, ValueError) as error:
        raise StartupError(f"option watchdog_config.dump_dir: cannot use {options.dump_dir!r} ({error}).") from None
    return Path(options.dump_dir)


def save_report(folder: Path, report: Report) -> Path:
    """Writes atomically. Saving a report again replaces it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"hang-{datetime.fromisoformat(report['time']):%Y%m%dT%H%M%S.%f}-{os.getpid()}.json"
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(report, indent=1) + "\n")
    return unfinished.replace(path)


class HangLog:
    def __init__(self, options: WatchdogOptions, logger: logging.Logger) -> None:
        self.recent: deque[Report] = deque(maxlen=_KEPT_REPORTS)
        # Each starts at zero, since Prometheus sees no increase in a series' first sample.
        self.counts = dict.fromkeys(_KINDS, 0)
        self.num_rebuilds, self.last_recovery_s = 0, 0.0
        self._folder, self._logger = report_folder(options), logger

    def add(self, report: Report, labels: dict[str, str]) -> None:
        report.update(labels)
        self.recent.append(report)
        self.counts[report["kind"]] += 1
        # As a repr, since an error's text can hold a user's.
        details = (report["summary"], len(report["request_ids"]), self._save(report))
        self._logger.error("Hang report: %r. Requests: %d. %s", *details)

    def note_recovery(self, report: Report, elapsed_s: float, replaced: list[str]) -> None:
        self.num_rebuilds += 1
        self.last_recovery_s = elapsed_s
        report["recovery"] = {"seconds": round(elapsed_s, 3), "replaced": replaced}
        self._save(report)
        self._logger.warning("The engine is back after %.1f s. Replaced: %s.", elapsed_s, ", ".join(replaced))

    def _save(self, report: Report) -> str:
        try:
            return f"Saved as {str(save_report(self._folder, report))!r}."
        except OSError as error:
            return f"It could not be saved ({error!r})."
