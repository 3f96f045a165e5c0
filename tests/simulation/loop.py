"""An event loop whose clock jumps to the next timer, and which has no sockets."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now_s, self._selector, self.readers = 0.0, self, {}

    def time(self):
        return self._now_s

    def select(self, timeout_s):
        assert timeout_s is not None, "nothing will ever happen again"
        self._now_s += timeout_s
        return []

    def add_reader(self, descriptor, callback):
        self.readers[descriptor] = callback

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
