"""The level and format of what a server's processes log."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from .config.options import Options

_TEXT_FORMAT = "%(levelname)s %(asctime)s %(name)s -- %(message)s"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, fields = getattr(record, "event", None) or (record.getMessage(), {})
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "process": record.process, "message": message, **fields}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logs(options: Options) -> None:
    """For this process. In a replica, Serve has set its own logger's level."""
    ours, handler = logging.getLogger("outrider"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_TEXT_FORMAT))
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(options.log_level.upper())
    if options.log_format == "json":
        for each in (handler, *logging.getLogger("ray.serve").handlers):
            each.setFormatter(_JsonFormatter())


def log_always(logger: logging.Logger, message: str) -> None:
    """At any level, for a line that scripts wait for."""
    logger.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, message, (), None))


def log_event(logger: logging.Logger, name: str, fields: dict[str, Any], level: int = logging.INFO) -> None:
    """As JSON in either format, so that a client's text among the fields stays text."""
    logger.log(level, "%s: %s", name, json.dumps(fields), extra={"event": (name, fields)})


def gib(size_bytes: float) -> str:
    size = max(0, size_bytes) / 2**30
    return f"{size:.3g} GiB" if size < 999 else f"{size:,.0f} GiB"
