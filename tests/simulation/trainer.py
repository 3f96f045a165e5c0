"""A trainer that learns nothing, promotes heads at random, and fails in every way that a real one can."""

import asyncio

from ray.exceptions import RayTaskError

from outrider.engine.training.status import TrainerStatus
from outrider.engine.training.versions import PromotedHead

TRAINER_FAULTS = ("trainer dies", "trainer hangs", "trainer freezes", "trainer raises", "full disk")


class FakeTrainer:
    def __init__(self, world, head):
        self.world, self.version, self.num_ticks = world, head.version if head else 0, 0
        self.fault = None

    async def poll(self, paths):
        if self.fault == "trainer freezes":
            await asyncio.Event().wait()
        if self.fault == "trainer raises":
            raise RayTaskError("poll", "", ArithmeticError("NaN, or out of memory"))
        self.num_ticks += self.fault != "trainer hangs"
        saved = 0 if self.fault == "full disk" else self.version
        return self.num_ticks, TrainerStatus({"steps": 2}, {"promoted_version": self.version, "saved_version": saved})

    async def head(self):
        return PromotedHead(self.version, {}) if self.version else None
