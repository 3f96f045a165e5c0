"""The draft role: follows the target's results directly, so that no other role stands between two steps.

A head drafts on the target's ranks. For one, this role only keeps the estimate of its acceptance.
"""

from array import array
from collections import deque
from importlib import import_module
from typing import TYPE_CHECKING

from ..config.resolved import EngineConfig
from ..layout import TARGET
from ..messages import DECODING, Drafts, Join, Message, Plan, Result
from ..metrics import DraftMetrics
from ..role import Epoch, Footprint, Post, Role
from .drafter import Ask, Drafter

if TYPE_CHECKING:
    from ..transfer.holder import Holder

# By name, so that lookup drafting does not import torch.
DRAFTERS = {
    "ngram": (".ngram", "NgramDrafter"),
    "draft_model": (".draft_model", "ModelDrafter"),
}
# The estimate of acceptance forgets half in about this many drafts.
_HALF_LIFE_DRAFTS = 1000


class Draft(Role):
    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self._metrics = DraftMetrics(config, post.seat.group, self.registry)
        self._recent_drafts = self._recent_accepted = 0.0
        self._holder: Holder | None = None

    def load(self) -> Footprint | None:
        if self.config.head:
            return None
        module, class_name = DRAFTERS.get(self.config.draft_method, (".plugin", "PluginDrafter"))
        self._drafter: Drafter = getattr(import_module(module, __package__), class_name)(self.config)
        self._drafter.show_progress(self.board.count_layer)
        return self._drafter.footprint

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._plans: deque[Plan] = deque()
        self._results: deque[Result] = deque()
        self._current: Plan | None = None  # drafted for, and waiting for its result
        self._followed: dict[int, tuple[Join, array[int]]] = {}
        self._num_ended = 0
        if not self.config.head:
            self._drafter.allocate(epoch.num_blocks)
        if self.config.draft and self.config.options.kv_transfer_config:
            from ..transfer.holder import Holder

            self._holder = Holder(self, self._drafter.pools())

    def stop(self) -> None:
        if self._holder:
            self._holder.close()
            self._holder = None

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Result):
            self._estimate(message)
            if not self.config.head:
                self._results.append(message)
        elif self._holder:
            self._holder.receive(message)

    def _estimate(self, result: Result) -> None:
        counts = [(drafts, len(run) - 1) for drafts, run in zip(result.num_drafts, result.runs, strict=True) if run]
        if num_drafts := sum(drafts for drafts, _ in counts):
            kept = 0.5 ** (num_drafts / _HALF_LIFE_DRAFTS)
            self._recent_drafts = kept * self._recent_drafts + num_drafts
            self._recent_accepted = kept * self._recent_accepted + sum(accepted for _, accepted in counts)
            self._metrics.steps.inc()
            self._metrics.acceptance.set(self._recent_accepted / self._recent_drafts)

    def tick(self) -> bool:
        while True:
            self.board.count_turn()
            if self._holder:
                self._holder.tick(self._num_ended)
            if self._current is None and self._plans:
                self._current = self._plans.popleft()
                self._begin(self._current)
            elif self._current is not None and self._results:
                self._end(self._current, self._results.popleft())
                self._current = None
            else:
                return False

    def _begin(self, plan: Plan) -> None:
        for join in plan.joins:
            self._followed.pop(join.slot, None)
            if join.speculates:
                self._followed[join.slot] = (join, array("i", join.token_ids))
        self._drafter.begin_step(plan)
        # With the result already here, the target did not wait for these drafts, and this role must catch up.
        asks, is_late = [], bool(self._results)
        for entry in plan.entries:
            if entry.start == DECODING and entry.slot in self._followed:
                join, token_ids = self._followed[entry.slot]
                # The plan had only bounds. The target adds one token of its own to any run.
                room = join.max_len - len(token_ids) - 1
                if room >= 0:
                    asks.append(Ask(entry.slot, token_ids, 0 if is_late else min(entry.max_drafts, room)))
        drafts = dict(zip((ask.slot for ask in asks), self._drafter.propose(asks), strict=True))
        if plan.depth:
            token_lists = [drafts.get(entry.slot, []) for entry in plan.entries]
            self.send(self.colleague(TARGET), Drafts(self.epoch, plan.header.step, token_lists))

    def _end(self, plan: Plan, result: Result) -> None:
        self._drafter.end_step(plan)
        self._num_ended += 1
        for entry, run in zip(plan.entries, result.runs, strict=True):
            if run and entry.slot in self._followed:
                if run[-1] < 0:
                    del self._followed[entry.slot]
                else:
                    self._followed[entry.slot][1].extend(run)
