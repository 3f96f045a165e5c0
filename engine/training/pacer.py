"""Keeps the trainer within its share of time. It has no clock of its own."""

import math

_RECENT_S = 60.0


class Pacer:
    def __init__(self, share: float, now_s: float) -> None:
        self._share, self._rests_until_s = share, now_s
        self.worked_s = 0.0
        self._noted_s, self._recent_s, self._recent_work_s = now_s, 0.0, 0.0

    def may_work(self, now_s: float, is_idle: bool) -> bool:
        return is_idle or now_s >= self._rests_until_s

    def note_work(self, began_s: float, now_s: float) -> None:
        """Also of an idle server, since a request may have come meanwhile."""
        self._rests_until_s = began_s + (now_s - began_s) / self._share
        self.worked_s += now_s - began_s
        self.note_time(now_s)
        self._recent_work_s += now_s - began_s

    def note_time(self, now_s: float) -> None:
        decay = math.exp((self._noted_s - now_s) / _RECENT_S)
        self._recent_s, self._recent_work_s = (
            decay * self._recent_s + now_s - self._noted_s,
            decay * self._recent_work_s,
        )
        self._noted_s = now_s

    @property
    def recent_share(self) -> float:
        return min(1.0, self._recent_work_s / self._recent_s) if self._recent_s else 0.0
