"""The target rank: runs each plan as it comes, and reports what the device accepted."""

import random
from collections import deque
from typing import NamedTuple

from ...kernels.progress import BY_MATCH, ON_DEVICE
from ..config.resolved import EngineConfig
from ..messages import DECODING, Drafts, Entry, Message, Plan, Result
from ..role import DRAFT, VERIFIER, Footprint, Role, Send
from .runner import ModelRunner, PendingPass
from .staging import Feed


class _LaunchedStep(NamedTuple):
    step: int
    pending: PendingPass
    num_drafts: list[int]


class TargetRank(Role):
    def __init__(self, config: EngineConfig, epoch: int, send: Send) -> None:
        super().__init__(config, epoch, send)
        self._plans: deque[Plan] = deque()
        self._drafts: dict[int, list[list[int]]] = {}
        self._launched: deque[_LaunchedStep] = deque()
        self._joined_tokens: dict[int, list[int]] = {}
        speculation = config.options.speculative_config
        self._synthetic_rates = speculation.synthetic_rates if speculation else None
        self._synthetic_chance = random.Random(config.options.seed or 0)

    def load(self) -> Footprint:
        self._runner = ModelRunner(self.config, self.config.target, run_rows=self.config.depth + 1)
        return self._runner.footprint

    def allocate(self, num_blocks: int) -> None:
        self._runner.allocate(num_blocks)

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Drafts):
            self._drafts[message.step] = message.token_ids

    def tick(self) -> bool:
        if self._can_launch():
            self._launch(self._plans.popleft())
        while self._launched and self._launched[0].pending.is_ready():
            step, pending, num_drafts = self._launched.popleft()
            result = Result(self.epoch, step, pending.runs(), num_drafts)
            # The draft first: the next step waits for it.
            for role in (DRAFT, VERIFIER) if self.config.depth else (VERIFIER,):
                self.send(role, result)
        return bool(self._launched) or self._can_launch()

    def _can_launch(self) -> bool:
        return bool(self._plans) and (self._plans[0].header.depth == 0 or self._plans[0].header.step in self._drafts)

    def _launch(self, plan: Plan) -> None:
        header = plan.header
        drafts = self._drafts.pop(header.step) if header.depth else [[] for _ in plan.entries]
        for join in plan.joins:
            self._joined_tokens[join.slot] = join.token_ids
        self._runner.slots.apply(plan.joins, plan.entries)
        feeds = [self._feed(entry, tokens) for entry, tokens in zip(plan.entries, drafts, strict=True)]
        pending = self._runner.launch(feeds, header.use_graph)
        self._launched.append(_LaunchedStep(header.step, pending, [len(tokens) for tokens in drafts]))

    def _feed(self, entry: Entry, drafts: list[int]) -> Feed:
        if entry.start != DECODING:
            chunk = self._joined_tokens[entry.slot][entry.start : entry.start + entry.num_tokens]
            return Feed(entry.slot, entry.start, chunk, int(entry.samples))
        forced_accepts = BY_MATCH
        if self._synthetic_rates is not None:
            chance = self._synthetic_chance.random()
            forced_accepts = sum(chance < rate for rate in self._synthetic_rates)
        return Feed(entry.slot, ON_DEVICE, [ON_DEVICE, *drafts], 1 + len(drafts), forced_accepts)
