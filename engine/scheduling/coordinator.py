"""The coordinator role: merges the groups' sizes into the one header that all ranks that share experts obey."""

from collections import deque
from collections.abc import Collection

from ..config.resolved import MAX_GRAPH_ROWS, EngineConfig
from ..layout import SCHEDULER, Seat
from ..messages import Go, Header, Message, Offer, Sizes
from ..role import Epoch, Role

_LEAST_PATIENCE_S = 0.05


def merge_sizes(config: EngineConfig, step: int, batches: Collection[Sizes]) -> Header:
    use_graph = all(each.fits_graph for each in batches)
    head_passes = max(each.head_passes for each in batches)
    if not config.layout.spreads_experts:
        return Header(step, use_graph, head_passes)
    rows = max(each.rows for each in batches)
    is_padded = use_graph if config.graph_sizes else rows <= min(MAX_GRAPH_ROWS, config.max_draws)
    drafting_rows = config.padded_size(max(each.drafting_rows for each in batches))
    busiest = max(batches, key=lambda each: each.num_requests)
    return Header(step, use_graph, head_passes, config.padded_size(rows) if is_padded else 0, drafting_rows, busiest)


class Coordinator(Role):
    """A step starts once any group has a batch for it, and each group is ready or has been waited for long enough.

    A group that misses a step runs it on padding, and its batch goes into the next.
    """

    idle_tick_s = 0.02

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._schedulers = [Seat(SCHEDULER, group) for group in range(self.config.layout.num_groups)]
        self._committed = [0] * len(self._schedulers)
        self._batches: dict[int, Sizes] = {}
        self._next_step = 0
        self._issued_s: deque[float] = deque()  # of the steps that no group has committed
        self._first_commit_s = self._patience_s = 0.0

    def receive(self, message: Message) -> None:
        if isinstance(message, Offer):
            self._committed[message.group] = message.steps_committed
            if message.sizes:
                self._batches[message.group] = message.sizes
            while len(self._issued_s) > self._next_step - message.steps_committed:
                # Groups end a step at different times, and the longer the step, the more so.
                self._first_commit_s = self.clock()
                self._patience_s = max(_LEAST_PATIENCE_S, self._first_commit_s - self._issued_s.popleft())

    def tick(self) -> bool:
        if not self._batches or len(self._issued_s) >= self.config.steps_in_flight:
            return False
        # A group that is further behind is late, and is not waited for.
        about_to_commit = self._next_step - self.config.steps_in_flight
        if about_to_commit in self._committed and self.clock() - self._first_commit_s < self._patience_s:
            return False
        header = merge_sizes(self.config, self._next_step, self._batches.values())
        for group, scheduler in enumerate(self._schedulers):
            self.send(scheduler, Go(self.epoch, header, group in self._batches))
        self._batches.clear()
        self._next_step += 1
        self._issued_s.append(self.clock())
        return False
