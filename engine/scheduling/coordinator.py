"""The DP coordinator: merges the groups' batch sizes into the one header that all EP ranks follow."""

from collections import deque
from collections.abc import Collection

from ..config.engine_config import EngineConfig
from ..config.parallel import SCHEDULER, ActorId
from ..messages import BatchReady, BatchSizes, Message, StepHeader, StepStart, UseExperts, UseHead
from ..role import Epoch, Role
from .prefill_budget import PrefillTimer

_MIN_WAIT_S = 0.05


def merge_sizes(
    config: EngineConfig, step: int, batches: Collection[BatchSizes], head_version: int = 0, expert_version: int = 0
) -> StepHeader:
    rows, head_passes = max(each.rows for each in batches), max(each.head_passes for each in batches)
    if not config.layout.is_dp_ep:
        return StepHeader(
            step, config.fits_graph(rows), head_passes, head_version=head_version, expert_version=expert_version
        )
    return StepHeader(
        step,
        config.fits_graph(rows),
        head_passes,
        rows=config.padded_size(rows),
        drafting_rows=config.padded_size(max(each.drafting_rows for each in batches)),
        busiest=max(batches, key=lambda each: each.num_requests),
        max_query_len=max(each.max_query_len for each in batches),
        has_prefill=any(each.rows > each.decode_rows for each in batches),
        head_version=head_version,
        expert_version=expert_version,
    )


class Coordinator(Role):
    """Starts a step once some DP group has a batch, and every other group is ready or too late.

    A group that misses a step runs a dummy batch, and its own batch goes into the next step.
    """

    idle_tick_s = 0.02

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._schedulers = [ActorId(SCHEDULER, dp_rank) for dp_rank in range(self.config.layout.dp_size)]
        self._committed = [0] * len(self._schedulers)
        self._batches: dict[int, BatchSizes] = {}
        self._next_step, self._head_version = 0, epoch.head_version
        self._expert_version = epoch.expert_map.version
        # The steps that no group has committed: when each was started, and its batches.
        self._issued: deque[tuple[float, list[BatchSizes]]] = deque()
        self._prefill_timer = PrefillTimer(self.config)
        self._first_commit_s = self._wait_budget_s = 0.0

    def receive(self, message: Message) -> None:
        if isinstance(message, BatchReady):
            self._committed[message.dp_rank] = message.steps_committed
            if message.sizes:
                self._batches[message.dp_rank] = message.sizes
            while len(self._issued) > self._next_step - message.steps_committed:
                self._end_step(*self._issued.popleft())
        elif isinstance(message, UseHead):
            self._head_version = message.version
        elif isinstance(message, UseExperts):
            self._expert_version = message.version

    def _end_step(self, issued_s: float, batches: list[BatchSizes]) -> None:
        now_s = self.clock()
        # A step that was started ahead began on the device when the one before it ended.
        self._prefill_timer.note_step(batches, now_s - max(issued_s, self._first_commit_s))
        # Groups end a step at different times, and a longer step has a wider spread.
        self._first_commit_s, self._wait_budget_s = now_s, max(_MIN_WAIT_S, now_s - issued_s)

    def tick(self) -> bool:
        if not self._batches or len(self._issued) >= self.config.steps_in_flight:
            return False
        # Wait only for groups that are finishing the last step, and not for those further behind.
        about_to_commit = self._next_step - self.config.steps_in_flight
        if about_to_commit in self._committed and self.clock() - self._first_commit_s < self._wait_budget_s:
            return False
        batches = list(self._batches.values())
        header = merge_sizes(self.config, self._next_step, batches, self._head_version, self._expert_version)
        max_cost = self._prefill_timer.max_cost(batches)
        for dp_rank, scheduler in enumerate(self._schedulers):
            self.send(scheduler, StepStart(self.epoch, header, dp_rank in self._batches, max_cost))
        self._batches.clear()
        self._next_step += 1
        self._issued.append((self.clock(), batches))
        return False
