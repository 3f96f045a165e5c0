"""The trainer: takes in the ranks' rows, trains within its share of time, and promotes the candidates that win."""

import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

import torch
from torch import Tensor

from ...models.heads.trainable.head import Windows
from ...models.heads.trainable.registry import TRAINABLE_HEADS
from ..config.engine_config import EngineConfig
from ..config.training import BATCH_SHAPES
from ..execution.memory import free_and_total_bytes, memory_name
from ..role import MemoryFootprint
from .arrays import to_arrays, to_tensor
from .feed.buffer import RowBuffer
from .feed.reader import RingReader
from .feed.ring import Ring
from .first_head import read_first_head
from .folder import HeadFolder
from .learning.judge import Judge
from .learning.learner import Learner
from .learning.teacher import FROZEN, Teacher
from .pacer import Pacer
from .saver import Saver
from .sizes import buffer_rows, state_widths, trainer_bytes, training_dtype
from .status import TrainerStatus
from .versions import NO_HEAD, PromotedHead, Resumed

logger = logging.getLogger(__name__)

# How often a token may be an anchor, on average. More would only teach the head its buffer by heart.
_MAX_REPLAYS = 4
_MIN_STEPS_UNJUDGED = 20
# A head must beat the one in use by these factors. The second is wider, since it undoes a win.
_TO_PROMOTE, _TO_ROLL_BACK = 1.01, 1.03
# For this many judgements, a new head is compared with the one before it too.
_PROBATION = 2
_MIN_HELD_OUT_TOKENS = 32
_LOSS_DECAY = 0.9


class Trainer:
    """Use it from one thread. Any error leaves it unfit, and its host then makes another."""

    def __init__(
        self,
        config: EngineConfig,
        device: torch.device,
        resumed: Resumed,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without a head from the trainer that it replaces, it reads one."""
        assert config.training is not None and config.head is not None
        self._config, self._device, self._clock, self._shape = config, device, clock, BATCH_SHAPES[device.type]
        options = config.training.options
        folder = HeadFolder(options.output_directory, config.options.model, config.draft_method)
        self.head, saved_version = resumed if resumed.head else read_first_head(config, folder)
        self.saver = Saver(folder, config.training, saved_version)
        arrays = self.head.arrays if self.head else {}
        self._frozen = {name: each for name, each in arrays.items() if name in FROZEN}
        self._current = {name: to_tensor(each, device) for name, each in arrays.items() if name not in FROZEN}
        self._previous: dict[str, Tensor] = {}
        frozen = {name: to_tensor(each) for name, each in self._frozen.items()}
        self._teacher = Teacher(config.target, config.head.spec, frozen, training_dtype(device), device)
        self._model = TRAINABLE_HEADS[config.draft_method](
            config.head.spec, config.num_speculative_tokens, self._teacher.embedding, self._shape.window_rows
        )
        self._judge = Judge(self._model, self._teacher)
        self._learner: Learner | None = None
        self._buffer, self._held_out = (
            RowBuffer(rows, state_widths(config), self._shape, device)
            for rows in (buffer_rows(config), self._shape.num_rows)
        )
        self._readers: dict[str, RingReader] = {}
        self._shares_device = not options.dedicated_gpu
        self._pacer = Pacer(options.time_share if self._shares_device else 1, clock())
        self._counts: Counter[str] = Counter()
        self._gauges: dict[str, float] = {}
        self._anchors_due = self._num_held_out = self._steps_unjudged = self._probation_left = 0
        self._has_new_rows = False

    def set_aside_memory(self) -> MemoryFootprint:
        """On a GPU it does its largest work once, and torch's allocator keeps that memory. Call it before `tick`."""
        size_bytes = trainer_bytes(self._config)
        if self._device.type == "cuda":
            before_bytes, windows = torch.cuda.memory_reserved(self._device), self._dummy_windows()
            learner = Learner(self._model, self._teacher, self._shape, windows, None)
            heads = [learner.candidate() for _ in range(3)]
            # The first two steps have both depths.
            for _ in range(2):
                learner.step(self._dummy_windows())
                self._judge.lengths(heads, windows)
            # The real learner must find this one's memory free.
            del learner
            gc.collect()
            size_bytes = torch.cuda.memory_reserved(self._device) - before_bytes + self._teacher.size_bytes
        return MemoryFootprint(size_bytes, 0, *free_and_total_bytes(self._device), memory_name(self._device))

    def _dummy_windows(self) -> Windows:
        sizes = self._shape[:2]
        states = (
            torch.randn(*sizes, width, dtype=torch.bfloat16, device=self._device)
            for width in state_widths(self._config)
        )
        zeros = torch.zeros(sizes, dtype=torch.int64, device=self._device)
        return Windows._make((*states, zeros, zeros + 1.0, zeros))

    def follow(self, paths: Collection[str]) -> None:
        """Names the ranks' rings."""
        self._readers = {path: each for path, each in self._readers.items() if path in paths}
        for path in paths:
            # Its rank may have died since.
            with suppress(OSError, ValueError):
                self._readers[path] = self._readers.get(path) or RingReader(
                    Ring(self._config, path), self._shape.window_rows
                )

    @property
    def _steps_due(self) -> int:
        if self._buffer.num_rows < self._shape.window_rows:
            return 0
        return self._anchors_due // (self._shape.num_windows * self._shape.num_anchors)

    @property
    def _may_judge(self) -> bool:
        return self._steps_unjudged > 0 and self._num_held_out >= _MIN_HELD_OUT_TOKENS

    def tick(self) -> bool:
        """Does one step or one judgement, if it may. Returns whether it did."""
        self._take_rows()
        if self.head:
            self.saver.offer(self.head)
        is_idle, began_s = all(each.is_idle for each in self._readers.values()), self._clock()
        self._pacer.note_time(began_s)
        if not self._pacer.may_work(began_s, is_idle):
            return False
        # Often at first, when each few steps gain much.
        period = min(self._shape.max_steps_unjudged, max(_MIN_STEPS_UNJUDGED, self._counts["steps"] // 3))
        if self._may_judge and (self._steps_unjudged >= period or (is_idle and not self._steps_due)):
            work = self._judge_candidate
        elif self._steps_due:
            work = self._step
        else:
            return False
        self._tell_ranks(is_working=True)
        work()
        self._tell_ranks(is_working=False)
        self._pacer.note_work(began_s, self._clock())
        return True

    def _tell_ranks(self, is_working: bool) -> None:
        for reader in self._readers.values():
            reader.note_work(is_working and self._shares_device)

    def _take_rows(self) -> None:
        for reader in self._readers.values():
            for rows, is_held_out in reader.read(self._clock()):
                num_tokens = int((rows.temperatures >= 0).sum())
                # A request can fail for states that overflowed.
                if num_tokens < 2 or not all(math.isfinite(each.sum(dtype=torch.float32)) for each in rows[:2]):
                    continue
                (self._held_out if is_held_out else self._buffer).add(rows)
                self._counts["tokens"] += num_tokens
                if is_held_out:
                    self._num_held_out += num_tokens
                else:
                    self._anchors_due = min(
                        self._anchors_due + _MAX_REPLAYS * num_tokens, _MAX_REPLAYS * self._buffer.num_rows
                    )
                    self._has_new_rows = True

    def _step(self) -> None:
        windows, self._has_new_rows = self._buffer.sample(self._has_new_rows), False
        loss = self._train_on(windows)
        self._gauges["loss"] = _LOSS_DECAY * self._gauges.get("loss", loss) + (1 - _LOSS_DECAY) * loss
        self._anchors_due -= self._shape.num_windows * self._shape.num_anchors
        self._counts["steps"] += 1
        self._steps_unjudged += 1

    def _train_on(self, windows: Windows) -> float:
        self._learner = self._learner or Learner(self._model, self._teacher, self._shape, windows, self._current)
        return self._learner.step(windows)

    def _judge_candidate(self) -> None:
        assert self._learner is not None
        self._steps_unjudged, self._probation_left = 0, self._probation_left - 1
        if self._probation_left < 0:
            self._previous = {}
        heads = [self._learner.candidate(), *filter(None, (self._current, self._previous))]
        if not (lengths := self._judge.lengths(heads, self._held_out.whole())):
            return
        # Without a head, a step gives one token.
        candidate, current, previous = (*lengths, 1.0, 1.0)[:3]
        self._gauges |= {"candidate_length": candidate, "held_out_length": current}
        if previous > _TO_ROLL_BACK * current and previous > candidate:
            self._promote(self._previous, previous, "rollbacks")
            self._previous = {}
        elif candidate > _TO_PROMOTE * current:
            self._previous, self._probation_left = self._current, _PROBATION
            self._promote(heads[0], candidate, "promotions")

    def _promote(self, weights: dict[str, Tensor], length: float, reason: str) -> None:
        what = "goes back to the head before the last" if reason == "rollbacks" else "is promoted"
        lengths = (length, self._gauges["held_out_length"])
        logger.info(
            "Head %d %s. Its held-out acceptance length is %.2f, against %.2f.", self._publish(weights), what, *lengths
        )
        self._gauges["held_out_length"] = length
        self._counts[reason] += 1

    def _publish(self, weights: dict[str, Tensor]) -> int:
        version = 1 + (self.head.version if self.head else NO_HEAD)
        self._current, self.head = weights, PromotedHead(version, to_arrays(weights) | self._frozen)
        return version

    def drill(self, kind: str) -> None:
        """Injects a `TrainerFault`."""
        if kind == "out_of_memory":
            torch.empty(2**50, dtype=torch.uint8, device=self._device)
        elif kind == "nan":
            windows = self._dummy_windows()
            windows.aux_states.fill_(math.nan)
            self._train_on(windows)
        elif self._current:
            self.saver.fails_next = kind == "full_disk"
            self._publish(self._current)

    def status(self) -> TrainerStatus:
        counts = {**self._counts, "seconds": self._pacer.worked_s, "failed_saves": self.saver.num_failures}
        gauges = {
            "time_share": self._pacer.recent_share,
            "steps_due": self._steps_due + self._may_judge,
            "buffer_usage": self._buffer.num_rows / self._buffer.capacity,
            "promoted_version": self.head.version if self.head else NO_HEAD,
            "saved_version": self.saver.saved_version,
        }
        return TrainerStatus(counts, self._gauges | gauges)
