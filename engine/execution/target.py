"""The target rank: runs each plan as it comes, and reports what the device accepted."""

import random
from collections import deque
from typing import NamedTuple

from ...kernels.progress import BY_MATCH, ON_DEVICE
from ..config.resolved import EngineConfig
from ..mask_memory import MaskMemory
from ..messages import DECODING, Drafts, Entry, Header, Join, Masks, Message, Plan, Result
from ..role import DRAFT, VERIFIER, Footprint, Role, Send
from .pending import HostCopy, PendingPass
from .runner import ForwardPass, ModelRunner
from .staging import Feed


class _BegunStep(NamedTuple):
    header: Header
    forward: ForwardPass


class _LaunchedStep(NamedTuple):
    step: int
    pending: PendingPass


class TargetRank(Role):
    def __init__(self, config: EngineConfig, epoch: int, send: Send) -> None:
        super().__init__(config, epoch, send)
        self._plans: deque[Plan] = deque()
        self._drafts: dict[int, list[list[int]]] = {}
        self._head_drafts: deque[tuple[Plan, HostCopy]] = deque()
        self._masks: dict[int, Masks] = {}
        self._mask_memory: MaskMemory | None = None
        self._begun: _BegunStep | None = None
        self._launched: deque[_LaunchedStep] = deque()
        self._joins: dict[int, Join] = {}
        speculation = config.options.speculative_config
        self._synthetic_rates = speculation.synthetic_rates if speculation else None
        self._synthetic_chance = random.Random(config.options.seed or 0)

    def load(self) -> Footprint:
        self._runner = ModelRunner(self.config, self.config.target, run_rows=self.config.depth + 1, is_target=True)
        return self._runner.footprint

    def allocate(self, num_blocks: int) -> None:
        self._runner.allocate(num_blocks)

    def receive(self, message: Message) -> None:
        if isinstance(message, Plan):
            self._plans.append(message)
        elif isinstance(message, Drafts):
            self._drafts[message.step] = message.token_ids
        elif isinstance(message, Masks):
            self._masks[message.step] = message

    def tick(self) -> bool:
        if self._can_begin():
            self._begin(self._plans.popleft())
        if self._begun and (not self._begun.header.has_masks or self._begun.header.step in self._masks):
            self._finish(self._begun)
            self._begun = None
        self._report()
        return bool(self._launched or self._head_drafts) or self._can_begin()

    def _report(self) -> None:
        while self._head_drafts and self._head_drafts[0][1].is_ready():
            plan, copy = self._head_drafts.popleft()
            lines = copy.read()[[entry.slot for entry in plan.entries]].tolist()
            drafts = [
                line[: min(count, entry.max_drafts)] for entry, (count, *line) in zip(plan.entries, lines, strict=True)
            ]
            self._drafts[plan.header.step] = drafts
            if plan.header.has_masks:
                self.send(VERIFIER, Drafts(self.epoch, plan.header.step, drafts))
        while self._launched and self._launched[0].step in self._drafts and self._launched[0].pending.is_ready():
            step, pending = self._launched.popleft()
            runs, num_drafts = pending.runs(), list(map(len, self._drafts.pop(step)))
            # The draft first, and without the scores: the next step waits for it.
            if self.config.has_draft_role:
                self.send(DRAFT, Result(self.epoch, step, runs, num_drafts))
            self.send(
                VERIFIER, Result(self.epoch, step, runs, num_drafts, pending.scores(runs), pending.prompt_scores())
            )

    def _can_begin(self) -> bool:
        if self._begun or not self._plans:
            return False
        header = self._plans[0].header
        return self.config.head is not None or header.depth == 0 or header.step in self._drafts

    def _begin(self, plan: Plan) -> None:
        header = plan.header
        if header.depth and self.config.head:
            # The pass takes them on the device. The host needs them only for masks and counts.
            self._head_drafts.append((plan, HostCopy(self._runner.slots.progress.drafts)))
            self._report()
            drafts = [[ON_DEVICE] * entry.max_drafts for entry in plan.entries]
        else:
            drafts = self._drafts.setdefault(header.step, [[] for _ in plan.entries])
        for join in plan.joins:
            self._joins[join.slot] = join
        self._runner.apply(plan.joins, plan.entries)
        feeds = [self._feed(entry, tokens) for entry, tokens in zip(plan.entries, drafts, strict=True)]
        self._begun = _BegunStep(header, self._runner.begin(feeds, header.use_graph))

    def _finish(self, begun: _BegunStep) -> None:
        masks = self._masks.pop(begun.header.step, None)
        if masks and masks.num_lines:
            self._mask_memory = self._mask_memory or MaskMemory(self.config, masks.path)
            self._runner.set_masks(self._mask_memory.lines[: masks.num_lines])
        pending = self._runner.finish(begun.forward, masks.lines if masks else {})
        self._launched.append(_LaunchedStep(begun.header.step, pending))
        # On a CPU the tokens are ready, and should not wait for the head.
        self._report()
        self._runner.run_head(begun.forward, begun.header.head_passes)

    def _feed(self, entry: Entry, drafts: list[int]) -> Feed:
        if entry.start != DECODING:
            join, end = self._joins[entry.slot], entry.start + entry.num_tokens
            scored_ids = join.token_ids[entry.start + 1 : end + 1] if join.scores_prompt else []
            chunk = join.token_ids[entry.start : end]
            feed = Feed(entry.slot, entry.start, chunk, int(entry.samples), scored_ids=scored_ids)
            return feed._replace(
                next_token=ON_DEVICE if entry.samples else join.token_ids[end], next_drafts=entry.next_drafts
            )
        forced_accepts = BY_MATCH
        # A grammar could not go on from a draft that it forbids.
        if self._synthetic_rates is not None and not entry.is_constrained:
            chance = self._synthetic_chance.random()
            forced_accepts = sum(chance < rate for rate in self._synthetic_rates)
        tokens = [ON_DEVICE, *drafts]
        return Feed(entry.slot, ON_DEVICE, tokens, len(tokens), forced_accepts, next_drafts=entry.next_drafts)
