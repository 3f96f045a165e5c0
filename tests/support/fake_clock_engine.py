"""The real scheduler and draft role, around a target that computes nothing and charges a fake clock."""

import math
import random
from collections import deque
from itertools import count
from types import SimpleNamespace

from outrider.engine.config.engine_config import EngineConfig, HeadSource, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import DRAFT, SCHEDULER, TARGET, VERIFIER, ActorId
from outrider.engine.drafting import draft_model
from outrider.engine.drafting.lookup import Proposal
from outrider.engine.drafting.ngram import NgramDrafter
from outrider.engine.messages import Commit, Confidences, Drafts, PassTimes, StepResult, Submit, Timings
from outrider.engine.requests.types import Request, Sampling
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.startup.assembly import create_role
from outrider.engine.supervision.board import StatusBoard
from outrider.kernels.sampling.limits import ON_DEVICE
from outrider.models.heads.spec import HeadSpec
from tests.support.fake_device import fake_block_head, fake_spec

RIGHT, WRONG = 1, 2
MAX_LEN, PROMPT_TOKENS, OUTPUT_TOKENS = 1024, 128, 256
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512)
PASS_SHARES = {"mtp": 0.06, "draft_model": 0.25, "ngram": 0, "dspark": 0.25}


class Priced:
    """Rows are free up to `free_rows`. A step that waits for the draft role takes `wait_s` longer.

    A step outside a CUDA graph costs `eager_factor` times as much. The start-up timings are off by `misjudged`, and
    know nothing of the wait or of eager steps. Times and rates are in plain steps, of `step_s` seconds each.
    """

    def __init__(
        self, monkeypatch, method, free_rows=128, wait_s=0.1, misjudged=1.0, device="cuda", step_s=1, **speculation
    ):
        self.eager_factor, self.step_s = 1, step_s
        self.is_disturbed = lambda now_s: False  # whether a trainer is at work, which doubles a step's time
        self.host_s = self.lookup_s = 0  # the draft role's clock, and what a request's lookup adds to a step's wait
        self.free_rows, self.wait_s, self.share = free_rows, wait_s, PASS_SHARES.get(method, 0)
        self.rng, self.chance, self.now_s, self.ids = random.Random(0), 0.0, 0.0, count()
        self.plans, self.mail, self.drafts, self.left, self.made = [], deque(), {}, {}, {}
        self.waiting, self.num_open, self.num_passes = deque(), 0, 0
        drafter = {"method": method, "num_speculative_tokens": 4, **speculation}
        drafter |= {"model": "d"} if method in ("draft_model", "dspark") else {}
        options = parse_options({"model": "m", "speculative_config": drafter if method else None})
        source = ModelSource(fake_spec(), None, MAX_LEN)
        heads = {"mtp": HeadSpec("", SimpleNamespace(max_positions=MAX_LEN)), "dspark": fake_block_head(MAX_LEN, 4)}
        self.config = EngineConfig(
            *(options, source, source if method == "draft_model" else None, device, "", 8192, 2, SIZES, (), ""),
            draft_method=method,
            head=HeadSource(heads[method], None) if method in heads else None,
        )
        target, own = (
            PassTimes(SIZES, [k * step_s * self.rows_s(n) for n in SIZES], 0) for k in (1, misjudged * self.share)
        )
        ignore = lambda *_: None  # noqa: E731
        runner = SimpleNamespace(launch=self.launch_draft_model, allocate=ignore, apply=ignore)
        loaded = SimpleNamespace(runner=runner, footprint=None, times=SimpleNamespace(model=own))
        monkeypatch.setattr(draft_model, "load_model", lambda *_, **__: loaded)
        monkeypatch.setattr(NgramDrafter, "propose", lambda _, __, most: self.look_up(most))
        self.roles = {}
        for actor_id in [ActorId(SCHEDULER), *([ActorId(DRAFT)] if method else [])]:
            role = self.roles[actor_id] = create_role(
                self.config, RoleContext(actor_id, lambda *x: self.mail.append(x), StatusBoard(), lambda: self.host_s)
            )
            role.load()
            role.start(Epoch(0, 20_000))
        if self.config.adapts_depth:
            self.mail.append((ActorId(DRAFT), Timings(0, target, own)))

    def rows_s(self, rows):
        return max(1, self.config.padded_size(rows) / self.free_rows)

    def guess(self, count):
        return [RIGHT if self.rng.random() < self.chance else WRONG for _ in range(count)]

    def look_up(self, count):
        self.host_s += self.lookup_s * self.step_s
        return Proposal(self.guess(count), 5)

    def head_drafts(self, entry, count):
        return self.guess(count)

    def launch_draft_model(self, inputs):
        self.now_s += self.share * self.rows_s(sum(len(request_input.token_ids) for request_input in inputs))
        self.num_passes += 1
        return SimpleNamespace(sampled_ids=lambda: [self.guess(request_input.num_logits) for request_input in inputs])

    def step(self, plan):
        self.plans.append(plan)
        self.left |= {new_request.request_index: OUTPUT_TOKENS for new_request in plan.new_requests}
        drafts = self.drafts.pop(plan.header.step, [[ON_DEVICE] * entry.max_drafts for entry in plan.entries])
        rows = sum(entry.num_tokens for entry in plan.entries) + sum(map(len, drafts))
        rows_s = self.rows_s(rows) if plan.header.use_graph else self.eager_factor * max(1, rows / self.free_rows)
        is_disturbed = self.is_disturbed(self.now_s)
        self.now_s += (
            rows_s * (1 + is_disturbed) + (self.wait_s + self.lookup_s * len(plan.entries)) * plan.awaits_drafts
        ) * self.rng.uniform(0.95, 1.05)
        sampled_ids, ended = [], []
        for entry, tokens in zip(plan.entries, drafts, strict=True):
            tokens = self.head_drafts(entry, len(tokens)) if ON_DEVICE in tokens else tokens
            sampled_ids.append(
                [RIGHT] * min(self.left[entry.request_index], entry.samples + [*tokens, WRONG].index(WRONG))
            )
            self.left[entry.request_index] -= len(sampled_ids[-1])
            ended += [entry.request_index] * (sampled_ids[-1] != [] and not self.left[entry.request_index])
        self.num_open -= len(ended)
        time_s = None if is_disturbed else self.now_s * self.step_s
        result = StepResult(0, plan.header.step, sampled_ids, list(map(len, drafts)), time_s=time_s)
        self.mail += [(ActorId(DRAFT), result), (ActorId(SCHEDULER), Commit(0, plan.header.step, sampled_ids, ended))]
        drafting = sum(entry.next_drafts > 0 for entry in plan.entries)
        self.now_s += plan.header.head_passes * self.share * self.rows_s(drafting)

    def rate(self, limits, chance=0.0):
        """Tokens a second. Each request is sent once fewer than its limit are open."""
        self.chance, began_s, limits = chance, self.now_s, deque(limits)
        num_tokens = len(limits) * OUTPUT_TOKENS
        while limits or self.mail or self.waiting:
            while limits and self.num_open < limits[0]:
                limits.popleft()
                self.num_open, number = self.num_open + 1, next(self.ids)
                sizes = ([number] * PROMPT_TOKENS, PROMPT_TOKENS + OUTPUT_TOKENS)
                request = Request(str(number), *sizes, Sampling(0), max_drafts=self.config.num_speculative_tokens)
                self.mail.append((ActorId(SCHEDULER), Submit(0, request, "")))
            while self.mail:
                actor_id, message = self.mail.popleft()
                if isinstance(message, Drafts):
                    self.drafts[message.step] = message.token_ids
                elif actor_id.role == TARGET:
                    self.waiting.append(message)
                elif actor_id.role != VERIFIER and actor_id in self.roles:
                    self.roles[actor_id].deliver(message)
                    if not self.mail or self.mail[0][0] != actor_id:
                        self.roles[actor_id].tick()
            if self.waiting:
                self.step(self.waiting.popleft())
        return num_tokens / (self.now_s - began_s)


class PricedBlocks(Priced):
    """Each draft gets one of `chances` at random. The head's estimate is off by `bias`, in log-odds."""

    def __init__(self, monkeypatch, free_rows, chances, bias=0, **options):
        super().__init__(monkeypatch, "dspark", free_rows, **options)
        self.chances, self.bias = chances, bias

    def head_drafts(self, entry, count):
        return self.made[entry.request_index][:count]

    def step(self, plan):
        super().step(plan)
        indices, estimates = [entry.request_index for entry in plan.entries if entry.next_drafts], []
        for index in indices:
            chances = self.rng.choices(self.chances, k=4)
            self.made[index] = [RIGHT if self.rng.random() < chance else WRONG for chance in chances]
            estimates.append([math.log((chance + 1e-3) / (1 - chance)) + self.bias for chance in chances])
        if plan.reports_confidences:
            message = Confidences(0, indices, [self.made[index] for index in indices], estimates)
            self.mail.append((ActorId(DRAFT), message))
