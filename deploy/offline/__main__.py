"""Reads the launch, and stops everything when the caller asks for that or is gone."""

import os
import pickle
import select
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ...engine.offline.calls import STOP_TIMEOUT_S, Launch, end_session
from ..loopback import loopback_environment

_POLL_S = 0.2


def _stop_with_caller(launch: Launch, clean_ups: list[Callable[[], None]]) -> None:
    # A forked child of the caller can hold the pipe open after its death.
    while os.getppid() == launch.caller_pid and not select.select([sys.stdin], [], [], _POLL_S)[0]:
        pass

    def clean_up() -> None:
        for each in reversed(clean_ups):
            with suppress(Exception):  # what it leaves is killed
                each()

    # Ray may keep it waiting.
    (cleaning := threading.Thread(target=clean_up, daemon=True)).start()
    cleaning.join(STOP_TIMEOUT_S / 2)
    shutil.rmtree(launch.folder, ignore_errors=True)
    end_session(os.getpid())
    os._exit(0)


def main() -> None:
    launch: Launch = pickle.load(sys.stdin.buffer)
    clean_ups: list[Callable[[], None]] = []
    if launch.ray_address is None:
        os.environ.update(loopback_environment(os.environ))
    # The caller picks the actors' log lines out of this process's output.
    os.environ.update(RAY_DISABLE_WORKER_LOG_PREFIX="1", RAY_DEDUP_LOGS="0")
    threading.Thread(target=_stop_with_caller, args=(launch, clean_ups), daemon=True).start()
    from .driver import drive

    drive(launch, clean_ups)


if __name__ == "__main__":
    main()
