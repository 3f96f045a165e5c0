"""The DP coordinator: merges the groups' batch sizes into the one header that all EP ranks follow."""

from collections import deque
from collections.abc import Collection

from ..config.engine_config import MAX_GRAPH_ROWS, EngineConfig
from ..config.parallel import SCHEDULER, ActorId
from ..messages import BatchReady, BatchSizes, Message, StepHeader, StepStart
from ..role import Epoch, Role

_MIN_WAIT_S = 0.05


def merge_sizes(config: EngineConfig, step: int, batches: Collection[BatchSizes]) -> StepHeader:
    use_graph = all(each.fits_graph for each in batches)
    head_passes = max(each.head_passes for each in batches)
    if not config.layout.uses_ep:
        return StepHeader(step, use_graph, head_passes)
    rows = max(each.rows for each in batches)
    is_padded = use_graph if config.graph_sizes else rows <= min(MAX_GRAPH_ROWS, config.max_logit_rows)
    drafting_rows = config.padded_size(max(each.drafting_rows for each in batches))
    busiest = max(batches, key=lambda each: each.num_requests)
    return StepHeader(
        step, use_graph, head_passes, config.padded_size(rows) if is_padded else 0, drafting_rows, busiest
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
        self._next_step = 0
        self._issued_s: deque[float] = deque()  # start times of the steps that no group has committed
        self._first_commit_s = self._wait_budget_s = 0.0

    def receive(self, message: Message) -> None:
        if isinstance(message, BatchReady):
            self._committed[message.dp_rank] = message.steps_committed
            if message.sizes:
                self._batches[message.dp_rank] = message.sizes
            while len(self._issued_s) > self._next_step - message.steps_committed:
                # Groups end a step at different times, and a longer step has a wider spread.
                self._first_commit_s = self.clock()
                self._wait_budget_s = max(_MIN_WAIT_S, self._first_commit_s - self._issued_s.popleft())

    def tick(self) -> bool:
        if not self._batches or len(self._issued_s) >= self.config.steps_in_flight:
            return False
        # Wait only for groups that are finishing the last step, and not for those further behind.
        about_to_commit = self._next_step - self.config.steps_in_flight
        if about_to_commit in self._committed and self.clock() - self._first_commit_s < self._wait_budget_s:
            return False
        header = merge_sizes(self.config, self._next_step, self._batches.values())
        for dp_rank, scheduler in enumerate(self._schedulers):
            self.send(scheduler, StepStart(self.epoch, header, dp_rank in self._batches))
        self._batches.clear()
        self._next_step += 1
        self._issued_s.append(self.clock())
        return False
