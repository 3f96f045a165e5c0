"""Hosts the trainer in the thread of a `LocalEngine`, between its steps."""

import logging
import time
from collections.abc import Callable

import torch
from prometheus_client import Metric

from ...models.errors import StartupError, first_line
from ..config.engine_config import EngineConfig
from ..config.parallel import TARGET, ActorId
from ..execution.model_runner import explaining_oom
from ..execution.target import TargetRank
from ..metrics import relabel
from .learning.learner import Diverged
from .status import TrainingRecord
from .trainer import Trainer
from .versions import NO_HEAD, Resumed

logger = logging.getLogger(__name__)

_POLL_S = 0.02


class LocalTraining:
    def __init__(self, config: EngineConfig, rank: TargetRank, announce: Callable[[int], None]) -> None:
        """`announce` tells the scheduler of a head that the rank has staged."""
        assert config.training is not None and rank.tap is not None
        self._config, self._rank, self._announce, self._paths = config, rank, announce, [rank.tap.ring.path]
        self._device = torch.device(config.device)
        if config.training.options.dedicated_gpu:
            if torch.cuda.device_count() < 2:
                raise StartupError(
                    "option speculative_config.online_training.dedicated_gpu: needs a second GPU. Remove it."
                )
            self._device = torch.device("cuda", (torch.cuda.current_device() + 1) % torch.cuda.device_count())
        with explaining_oom():
            self._trainer = Trainer(config, self._device, Resumed())
            self.footprint = self._trainer.set_aside_memory()
        self._record, self._due_s = TrainingRecord(), 0.0
        self.version = NO_HEAD  # the newest that the rank has
        self._stage()

    def _stage(self) -> bool:
        head = self._trainer.head
        if not head or head.version == self.version or self._rank.heads.version != self.version:
            return False
        self._rank.heads.stage(head)
        self.version = head.version
        return True

    def tick(self) -> None:
        if time.monotonic() < self._due_s:
            return
        self._trainer.follow(self._paths)
        if (has_worked := self._tick_trainer()) is None:
            resumed = Resumed(self._trainer.head, self._trainer.saver.saved_version)
            # First, since there is memory for only one.
            del self._trainer
            self._trainer = Trainer(self._config, self._device, resumed)
        self._due_s = 0.0 if has_worked else time.monotonic() + _POLL_S
        self._record.update(self._trainer.status())
        if self._stage():
            self._announce(self.version)

    def _tick_trainer(self) -> bool | None:
        """None if it has failed."""
        try:
            return self._trainer.tick()
        except (Diverged, torch.OutOfMemoryError) as error:
            logger.warning("The trainer failed (%s), and starts again from the last promoted head.", first_line(error))
            self._record.note_restart()
            return None

    def series(self) -> list[Metric]:
        families = self._record.series(self._config.layout, {ActorId(TARGET): self._rank.heads.version})
        return relabel(families, {"model_name": self._config.model_name})
