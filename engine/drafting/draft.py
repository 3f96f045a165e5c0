"""The draft role: follows the target's results directly, so that no other role stands between two steps."""

from array import array
from collections import deque
from importlib import import_module

from ..layout import TARGET
from ..messages import DECODING, Drafts, Join, Message, Plan, Result
from ..role import Epoch, Footprint, Role
from .drafter import Ask, Drafter

# By name, so that lookup drafting does not import torch.
DRAFTERS = {
    "ngram": (".ngram", "NgramDrafter"),
    "draft_model": (".draft_model", "ModelDrafter"),
}


class Draft(Role):
    def load(self) -> Footprint | None:
        module, class_name = DRAFTERS.get(self.config.draft_method, (".plugin", "PluginDrafter"))
        self._drafter: Drafter = getattr(import_module(module, __package__), class_name)(self.config)
        self._drafter.show_progress(self.board.count_layer)
        return self._drafter.footprint

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._drafter.allocate(epoch.num_blocks)
        self._plans: deque[Plan] = deque()
        self._results: deque[Result] = deque()
        self._current: Plan | None = None  # drafted for, and waiting for its result
        self._followed: dict[int, tuple[Join, array[int]]] = {}

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Result):
            self._results.append(message)

    def tick(self) -> bool:
        while True:
            self.board.count_turn()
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
        for entry, run in zip(plan.entries, result.runs, strict=True):
            if run and entry.slot in self._followed:
                if run[-1] < 0:
                    del self._followed[entry.slot]
                else:
                    self._followed[entry.slot][1].extend(run)
