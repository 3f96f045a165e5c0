"""Keeps Ray's notices and colour codes out of a command's output. Ray's own log files still have them.

As a command it is Serve's own, made quiet: `python -m outrider.deploy.runtime.quiet run CONFIG`.
"""

import os
import re
import sys
import threading
from typing import Any, TextIO

_RAY_VARIABLES = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    # It would fold lines that look alike, and add a notice of its own.
    "RAY_DEDUP_LOGS": "0",
}
# Ray sets this off itself, by using what it has deprecated.
_RAY_WARNING = "ignore:This API is deprecated and may be removed in future Ray releases"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_TIME = r"[\d-]+ [\d:,]+"
# Only what is known to be harmless, and from the start of a line. Anything else shows.
_NOTICES = (
    rf"{_TIME}\t(INFO|SUCC) \w+\.py:\d+ -- ",
    rf"INFO {_TIME} (controller|proxy|serve) ",
    rf"INFO {_TIME} \S+ \S+ -- Started <ray\.",
    r"(Running config file: |Submitted deploy config successfully|Got KeyboardInterrupt, shutting down)",
    # Weights take longer than that to load.
    rf"WARNING {_TIME} controller \d+ -- Deployment .* taken more than \d+s to initialize\.$",
    r"This may be caused by a slow __init__ or reconfigure method\.$",
    # The proxy asks again, with a longer deadline.
    rf"WARNING {_TIME} proxy \S+ -- Failed to get queue length from Replica\(.*\) within 0\.1s\.",
    # No tensor passes through Ray's object store, and its CPUs are only reservations.
    rf"{_TIME}\tWARNING \w+\.py:\d+ -- (WARNING: The object store is using|Detecting docker specified CPUs|"
    r"Ray currently does not support initializing Ray with fractional cpus)",
)
_NOTICE = re.compile("|".join(f"(?:{each})" for each in _NOTICES))


class QuietStream:
    """Passes on a line when it is whole, or flushed. `print` writes its end apart, and several threads print."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.local()

    def write(self, text: str) -> int:
        *lines, self._thread.begun = (getattr(self._thread, "begun", "") + text).split("\n")
        plain = (_COLOUR.sub("", line) for line in lines)
        if kept := "".join(f"{line}\n" for line in plain if not _NOTICE.match(line)):
            self._stream.write(kept)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        begun, self._thread.begun = getattr(self._thread, "begun", ""), ""
        self._stream.write(_COLOUR.sub("", begun))
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def quieten_ray(keeps_notices: bool = False) -> None:
    """Before Ray is imported, which reads the variables and binds its handlers to the streams."""
    os.environ.update({name: os.environ.get(name, value) for name, value in _RAY_VARIABLES.items()})
    if keeps_notices:
        return
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, (_RAY_WARNING, os.environ.get("PYTHONWARNINGS"))))
    sys.stdout, sys.stderr = QuietStream(sys.stdout), QuietStream(sys.stderr)


if __name__ == "__main__":
    quieten_ray()
    print("Starting Ray.", file=sys.stderr)
    from ray.serve.scripts import cli

    cli()
