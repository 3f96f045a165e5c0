"""Defers Ctrl-C until between two steps. Inside a step, it would leave the roles inconsistent."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Holds SIGINT back from its handler, until the yielded function is called or the block ends.

    A second one meanwhile goes through at once, in case the step hangs.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    held: list[FrameType | None] = []

    def deliver() -> None:
        if held:
            handler(signal.SIGINT, held.pop())

    def hold(_: int, frame: FrameType | None) -> None:
        deliver()
        held.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield deliver
    finally:
        # The handler may have set another.
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
        deliver()
