"""A role's status board: shared memory that another process can read while the role is stuck, suspended or dead."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ...kernels import trace as layout
from ...kernels.trace import Phase
from ...models.errors import PeerLost


class Activity(IntEnum):
    STARTING = 0
    DOWNLOADING = 1
    LOADING = 2
    CONNECTING = 3
    COMPILING = 4
    RUNNING = 5
    FAILED = 6
    LOST_PEERS = 7  # it failed because another rank did


class Awaited(IntEnum):
    NOTHING = 0
    DRAFTS = 1
    MASKS = 2
    PROGRESS = 3  # of the requests, from the pipeline's last stage


# The words of a board. STAGE is the activity before any failure. TICKS counts the role's ticks. LAYERS counts the
# layers launched and the tensors loaded. DEVICE_BYTES is the GPU memory in use. The last three are a scheduler's.
ACTIVITY, STAGE, DEVICE_BYTES, TICKS, LAYERS, AWAITED, PLANNED, COMMITTED, HAS_BATCH = range(9)
_PAGE_BYTES = 4096
# The trace has whole pages to itself, since they are mapped into the GPU.
_TRACE = _PAGE_BYTES // 8
_WORDS_BYTES = _PAGE_BYTES + -(-layout.TRACE_WORDS * 8 // _PAGE_BYTES) * _PAGE_BYTES
_ERROR = slice(_WORDS_BYTES, _WORDS_BYTES + 4 * _PAGE_BYTES)
_REQUESTS = slice(_ERROR.stop, _ERROR.stop + 64 * _PAGE_BYTES)
_ADVANCING = slice(_REQUESTS.stop, _REQUESTS.stop + 64 * _PAGE_BYTES)
BOARD_BYTES = _ADVANCING.stop


class Position(NamedTuple):
    """Orders ranks by how far they have come."""

    step: int
    phase: int
    draft_pass: int
    collectives: int  # entered in this phase or pass


class BoardSnapshot(NamedTuple):
    """A snapshot of a board, with the state of its process."""

    words: np.ndarray
    trace: np.ndarray
    error: str
    request_ids: str  # a scheduler's running requests, one on each line
    advancing_ids: str  # those of them that have made tokens in this epoch
    is_alive: bool = True
    is_suspended: bool = False
    resident_bytes: int = 0
    is_out_of_reach: bool = False  # its host does not answer, so this is the last snapshot read

    @property
    def activity(self) -> Activity:
        return Activity(self.words[ACTIVITY])

    @property
    def stage(self) -> Activity:
        return Activity(self.words[STAGE])

    @property
    def has_started(self) -> bool:
        return self.stage >= Activity.COMPILING

    @property
    def steps_ended(self) -> int:
        return int(self.trace[layout.STEPS_ENDED])

    @property
    def position(self) -> Position:
        if not self.trace[layout.PHASE]:
            return Position(-1, Phase.ENDED, 0, 0)
        return Position(*self.trace[[layout.STEP, layout.PHASE, layout.PASS, layout.PHASE_COLLECTIVES]].tolist())

    def passes_through(self, step: int) -> int:
        """The total draft passes that a rank had run, or a scheduler had planned, by the end of a recent step."""
        return int(self.trace[layout.PASS_HISTORY + step % layout.HISTORY_STEPS]) if step >= 0 else 0

    def collectives(self) -> list[list[int]]:
        """Oldest first."""
        count, ring = int(self.trace[layout.COLLECTIVES]), self.trace[layout.RING : layout.PASS_HISTORY]
        lines = ring.reshape(layout.RING_LINES, -1).tolist()
        return [lines[index % len(lines)] for index in range(max(0, count - len(lines)), count)]


class StatusBoard:
    def __init__(self, memory: Any = None) -> None:
        """`memory` is a buffer of BOARD_BYTES. Without one, the board is private to this process."""
        self._bytes = np.zeros(BOARD_BYTES, np.uint8) if memory is None else np.frombuffer(memory, np.uint8)
        self.words = self._bytes[:_PAGE_BYTES].view(np.int64)
        self.trace = self._bytes[_PAGE_BYTES:_WORDS_BYTES].view(np.int64)

    def show(self, activity: Activity) -> None:
        if activity <= Activity.RUNNING:
            self.words[STAGE] = activity
        self.words[ACTIVITY] = activity

    def clear(self) -> None:
        self.words[:] = 0
        for place in (_ERROR, _REQUESTS, _ADVANCING):
            self._write(place, "")

    def count_tick(self) -> None:
        self.words[TICKS] += 1

    def count_layer(self) -> None:
        self.words[LAYERS] += 1

    def show_plan(self, step: int, total_passes: int) -> None:
        self.trace[layout.PASS_HISTORY + step % layout.HISTORY_STEPS] = total_passes
        self.words[PLANNED] = step + 1

    def show_requests(self, request_ids: Iterable[str], advancing_ids: Iterable[str] = ()) -> None:
        self._write(_REQUESTS, "\n".join(request_ids))
        self._write(_ADVANCING, "\n".join(advancing_ids))

    def show_failure(self, error: BaseException, traceback: str = "") -> None:
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        self._write(_ERROR, f"{first_line}\n{traceback[-8000:]}")
        self.show(Activity.LOST_PEERS if isinstance(error, PeerLost) else Activity.FAILED)

    def _write(self, place: slice, text: str) -> None:
        area = self._bytes[place]
        encoded = np.frombuffer(text.encode(errors="replace")[: len(area) - 8], np.uint8)
        area[8 : 8 + len(encoded)] = encoded
        area[:8].view(np.int64)[0] = len(encoded)

    def _text(self, place: slice) -> str:
        area = self._bytes[place]
        return area[8 : 8 + area[:8].view(np.int64)[0]].tobytes().decode(errors="replace")

    def read(self, is_alive: bool = True, is_suspended: bool = False) -> BoardSnapshot:
        words, trace = self.words[: HAS_BATCH + 1].copy(), self.trace[: layout.TRACE_WORDS].copy()
        # Before the start, the trace holds warm-up passes or the last epoch.
        if words[STAGE] < Activity.COMPILING:
            trace[:] = 0
        return BoardSnapshot(
            words, trace, self._text(_ERROR), self._text(_REQUESTS), self._text(_ADVANCING), is_alive, is_suspended
        )
