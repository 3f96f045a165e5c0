"""The Ray actor that hosts the trainer. It takes no part in any step or epoch, so its faults cannot stop serving."""

import asyncio
import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..engine.config.engine_config import EngineConfig
from ..engine.logs import configure_logs
from ..engine.role import MemoryFootprint
from ..engine.supervision.faults import TrainerFault
from ..engine.training.status import TrainerStatus
from ..engine.training.versions import PromotedHead, Resumed
from .placement import Device
from .supervision.probe import Process, this_process

_REST_S = 0.01
# Of what start-up measured. Beyond that the trainer runs out of memory, and not the rank beside it.
_MEMORY_SLACK = 1.1


class OutriderTrainer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainer")
        self._trainer: Any = None
        self._loop_end: Future[None] | None = None
        self._paths: list[str] = []
        self._faults: list[TrainerFault] = []
        self._status, self._num_ticks = TrainerStatus(), 0

    async def identify(self) -> Process:
        return this_process()

    async def load(
        self,
        config: EngineConfig,
        device: Device | None,
        num_threads: int,
        head: PromotedHead | None,
        saved_version: int,
    ) -> MemoryFootprint:
        """`device` is that of the rank whose GPU it shares."""
        footprint = await asyncio.wrap_future(
            self._thread.submit(self._load, config, device, num_threads, Resumed(head, saved_version))
        )
        self._loop_end = self._thread.submit(self._loop)
        return footprint

    def _load(self, config: EngineConfig, device: Device | None, num_threads: int, resumed: Resumed) -> MemoryFootprint:
        if device:
            os.environ["CUDA_VISIBLE_DEVICES"] = device.visible.split(",")[device.position]
        import torch

        from ..engine.execution.model_runner import explaining_oom
        from ..engine.training.trainer import Trainer

        configure_logs(config.options)
        torch.set_num_threads(num_threads)
        with explaining_oom():
            self._trainer = Trainer(config, torch.device(config.device), resumed)
            footprint = self._trainer.set_aside_memory()
        if device:
            limit_bytes = int(_MEMORY_SLACK * torch.cuda.memory_reserved())
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / footprint.total_bytes))
            footprint = footprint.with_more(limit_bytes - torch.cuda.memory_reserved())
        self._status = self._trainer.status()
        return footprint

    def _loop(self) -> None:
        while True:
            if self._faults:
                self._fire(self._faults.pop(0))
            self._trainer.follow(self._paths)
            if not self._trainer.tick():
                time.sleep(_REST_S)
            self._status, self._num_ticks = self._trainer.status(), self._num_ticks + 1

    def _fire(self, fault: TrainerFault) -> None:
        if fault.kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "stall":
            time.sleep(3600)
        else:
            self._trainer.drill(fault.kind)

    async def poll(self, paths: list[str]) -> tuple[int, TrainerStatus]:
        """Takes the ranks' rings. Gives a count that rises while the trainer lives, or raises its error."""
        if self._loop_end and self._loop_end.done():
            self._loop_end.result()
        self._paths = paths
        return self._num_ticks, self._status

    async def head(self) -> PromotedHead | None:
        return self._trainer.head

    async def arm(self, fault: TrainerFault) -> None:
        self._faults.append(fault)
