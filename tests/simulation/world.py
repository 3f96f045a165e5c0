"""The real control roles, watchdog and crash policy, on a fake clock, channels and ranks.

Transfers run between the groups of one engine, each of which both prefills and decodes.
"""

import heapq
import random
from collections import Counter
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

from msgspec.structs import replace
from tokenizers import Tokenizer, models

from outrider.engine.assembly import create_role
from outrider.engine.config.options import parse_options
from outrider.engine.config.resolved import EngineConfig, HeadSource, ModelSource
from outrider.engine.layout import DRAFT, SCHEDULER, TARGET, TRANSFER, Seat
from outrider.engine.messages import Abort, Depths, Request, Sampling, Source, StopRules, Submit, Wishes
from outrider.engine.requests.routing import Router
from outrider.engine.role import Epoch, Post
from outrider.engine.supervision.board import Activity, Board
from outrider.engine.supervision.crashes import CrashPolicy
from outrider.engine.supervision.report import make_report
from outrider.engine.supervision.watchdog import POLL_S, Watchdog
from outrider.engine.transfer.orders import Leased, Letter
from outrider.engine.transfer.protocol import Profile
from outrider.models.errors import PeerLost
from outrider.models.spec import HeadSpec
from tests.simulation.ranks import FakeLink, FakeRank
from tests.support.fake_device import BLOCK, NUM_TOKENS, STOP, expected_output

MAX_LEN, DEPTH, LEASE_S = 32, 3, 0.8
CLIENT = "client"
LAYOUTS = [
    (1, 1, False),
    (2, 1, False),
    (1, 2, False),
    (2, 1, True),
    (1, 2, True),
    (1, 2, True),
    (2, 2, True),
    (1, 3, True),
]
HARMLESS = ("compile", "prefill")
COUNTED = {
    SCHEDULER: {"preemption": "preemptions"},
    TRANSFER: {"token moved": "tokens", "failed transfer": "failed", "expired lease": "expired"},
}
FINDINGS = {
    "kill": "died",
    "suspend": "suspended",
    "skip": "diverged",
    "stall": "stalled",
    "freeze": "stalled",
    "raise": "raised",
}


@cache
def cast_for(sizes, max_batch_rows, steps_in_flight, graph_sizes, has_transfers):
    """Roles outlive epochs, and so they can outlive seeds."""
    names = ("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel")
    given = {
        "block_size": BLOCK,
        "max_num_seqs": 4,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": DEPTH, "enable_adaptive_verification": False},
    }
    if has_transfers:
        given["kv_transfer_config"] = {"kv_connector_extra_config": {"kv_lease_duration": LEASE_S}}
    options = parse_options({"model": "m", **given, **dict(zip(names, sizes, strict=True))})
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(NUM_TOKENS)}, "0"))
    target = ModelSource(SimpleNamespace(vocab_size=NUM_TOKENS), None, MAX_LEN)
    head = HeadSource(HeadSpec("", SimpleNamespace(max_positions=MAX_LEN)), None)
    limits = (max_batch_rows, steps_in_flight, graph_sizes, frozenset(), tokenizer.to_str())
    config = EngineConfig(options, target, None, "cpu", "float32", *limits, head=head, profile=Profile({}, "", ""))
    cast = SimpleNamespace(config=config, world=None)
    cast.boards = {seat: Board() for seat in options.layout.seats(False, has_transfers)}

    def post(seat):
        return Post(seat, lambda *args: cast.world.send(seat, *args), cast.boards[seat], lambda: cast.world.now_s)

    cast.roles = {seat: create_role(cast.config, post(seat)) for seat in cast.boards if seat.role != TARGET}
    return cast


class World:
    timeout_s = 1.0

    def __init__(self, seed, rank_class=FakeRank):
        self.rng, self.rank_class, self.seen = (rng := random.Random(seed)), rank_class, Counter()
        self.has_transfers = rng.random() < 0.4
        cast = cast_for(*map(rng.choice, (LAYOUTS, [6, 64], [1, 2, 2], [(), (4, 16)])), self.has_transfers)
        cast.world, self.config, self.boards, self.roles = self, cast.config, cast.boards, dict(cast.roles)
        self.layout, self.num_blocks = cast.config.layout, rng.choice([8, 11, 40])
        self.now_s, self.events, self.order, self.channel_ends = 0.0, [], count(), {}
        self.policy, self.epoch, self.fault, self.struck = CrashPolicy(max_restarts=50), 0, None, {}
        self.requests, self.received, self.open, self.poisons = {}, {}, set(), set()
        self.handed_over = set()
        self._begin_epoch()
        arrival_s, has_poison = 0.0, rng.random() < 0.1
        for number in range(rng.randint(1, 10)):
            arrival_s += rng.choice([0, 0, 0, 0, 0.01, 0.05, 0.3])
            self.after(arrival_s, partial(self._arrive, str(number), has_poison and rng.random() < 0.3))
        for _ in range(0 if has_poison else rng.randrange(3)):
            self.after(rng.uniform(0, arrival_s + 0.1), self._plant_fault)
        for _ in range(rng.choice([0, 12])):
            self.after(rng.uniform(0, arrival_s + 0.2), self._wish)

    def _wish(self):
        """As a draft role would, for any depths at any time."""
        rng = self.rng
        depths = Depths(rng.randint(0, DEPTH), {name: rng.randint(0, DEPTH) for name in sorted(self.open)[::2]})
        self.send(CLIENT, Seat(SCHEDULER, rng.randrange(self.layout.num_groups)), Wishes(self.epoch, depths, Depths()))

    def after(self, delay_s, action):
        heapq.heappush(self.events, (self.now_s + delay_s, next(self.order), action))

    def run(self):
        """Until all work is done and nothing is left to report."""
        before = self._count_metrics()
        while self.events or self.open or self.struck or self._has_blocks_out():
            poll_s = self.now_s + POLL_S
            while self.events and self.events[0][0] <= poll_s:
                self.now_s, _, action = heapq.heappop(self.events)
                action()
            self.now_s = poll_s
            self._poll()
            assert self.now_s < 120, f"requests {sorted(self.open)} never finished, or blocks leaked"
        return self.seen + (self._count_metrics() - before)

    def _has_blocks_out(self):
        pools = (role._pool for seat, role in self.roles.items() if seat.role == SCHEDULER)
        return any(pool.num_available < self.num_blocks for pool in pools)

    def _count_metrics(self):
        counts = Counter()
        for seat, role in self.roles.items():
            for event, name in COUNTED.get(seat.role, {}).items():
                counts[event] += int(getattr(role._metrics, name)._value.get())
        return counts

    def send(self, sender, to, message):
        """Each channel keeps its order, and is now and then slow."""
        if isinstance(message, Letter):
            to, message = Seat(TRANSFER, int(to.split()[-1])), replace(message, sender=str(sender.group))
        elif isinstance(message, Leased):
            return self._hand_over(message, Source(str(sender.group), "", 0, message.lease_id))
        elif to != CLIENT and to.role == DRAFT:
            # `_wish` stands in for it.
            return
        delay_s = self.rng.uniform(0, 0.002) if self.rng.random() < 0.99 else self.rng.uniform(0, 0.3)
        end_s = self.channel_ends[sender, to] = max(self.channel_ends.get((sender, to), 0), self.now_s + delay_s)
        heapq.heappush(self.events, (end_s, next(self.order), partial(self._turn, to, message)))

    def _turn(self, seat, message=None):
        if seat == CLIENT:
            self._take_outputs(message)
        elif seat not in self.halted:
            try:
                if message:
                    self.roles[seat].deliver(message)
                self.roles[seat].tick()
            except PeerLost as error:
                self.seen["flagged step"] += 1
                self.fail(seat, error)

    def _arrive(self, request_id, is_poison):
        rng = self.rng
        prompt = [1] * rng.randrange(10) + rng.choices([1, 2], k=rng.randint(1, 6))
        max_len, stops = rng.randint(len(prompt) + 1, MAX_LEN), StopRules(token_ids=[STOP])
        self.requests[request_id] = Request(
            request_id, prompt, max_len, Sampling(0), stops, max_drafts=rng.randint(0, DEPTH)
        )
        self.received[request_id] = []
        # Its stand-in goes first, and leaves a lease.
        if self.has_transfers and not is_poison and rng.random() < 0.8:
            self.requests[request_id + "+"], self.received[request_id + "+"] = self.requests[request_id], []
            self.requests[request_id] = Request(
                request_id, prompt, len(prompt) + 1, Sampling(0), stops, wants_lease=True
            )
        self.open.add(request_id)
        if is_poison:
            self.poisons.add(request_id)
        elif rng.random() < 0.15:
            self.after(rng.uniform(0, 0.2), partial(self._abort, request_id))
        self._submit_waiting()

    def _hand_over(self, leased, source):
        request_id = leased.request_id + "+"

        def arrive():
            if request_id not in self.handed_over:
                self.handed_over.add(request_id)
                self.requests[request_id] = replace(self.requests[request_id], request_id=request_id, source=source)
                self.open.add(request_id)
                self._submit_waiting()
                if self.rng.random() < 0.3:
                    self.after(self.rng.uniform(0, 0.05), partial(self._abort, request_id))

        self.after(self.rng.choice([0, 0, 0.01, 0.1, self.rng.uniform(0.5, 1.5) * LEASE_S]), arrive)

    def _submit_waiting(self):
        for request_id in filter(self.policy.rulings.lets_run, sorted(self.open - self.groups.keys())):
            request = replace(self.requests[request_id], resume_output_ids=list(self.received[request_id]))
            group = self.groups[request_id] = self.router.place(request).group
            self.requests[request_id] = replace(request, source=None, resume_output_ids=[])
            self.send(CLIENT, Seat(SCHEDULER, group), Submit(self.epoch, request, CLIENT))

    def _abort(self, request_id):
        if request_id in self.open and request_id in self.groups:
            self.seen["abort"] += 1
            self.open.remove(request_id)
            self.send(CLIENT, Seat(SCHEDULER, self.groups[request_id]), Abort(self.epoch, request_id))

    def _take_outputs(self, message):
        for output in message.outputs if message.epoch == self.epoch else ():
            received, expected = self.received[output.request_id], expected_output(self.requests[output.request_id])
            received += output.token_ids
            assert received == (expected if output.finish_reason else expected[: len(received)])
            self.advanced.add(output.request_id)
            if output.finish_reason:
                self.open.discard(output.request_id)

    def _plant_fault(self):
        if self.fault or self.struck:
            return
        kind = self.rng.choice([*FINDINGS, *HARMLESS])
        ranks = [seat for seat in self.boards if seat.role == TARGET]
        if kind in ("kill", "suspend", "freeze"):
            seat = self.rng.choice(list(self.boards))
            self.halted[seat], self.struck[seat] = kind, (kind, self.now_s)
        else:
            self.fault = (self.rng.choice(ranks), kind)

    def strikes(self, seat, kind):
        if self.fault != (seat, kind) or self.rng.random() < 0.5:
            return False
        self.fault = None
        if kind in HARMLESS:
            self.seen[kind] += 1
            # No second fault while this one lasts, or the watchdog's patience would count as delay.
            self.fault = (seat, "spent")
        else:
            self.struck[seat] = (kind, self.now_s)
        return True

    def is_poisoned(self, seat, request_ids):
        if is_poisoned := seat.tensor_rank == 0 and not self.poisons.isdisjoint(request_ids):
            self.struck[seat] = ("raise", self.now_s)
        return is_poisoned

    def fail(self, seat, error):
        self.boards[seat].show_failure(error)
        self.halted[seat] = "failed"

    def _poll(self):
        for seat, role in self.roles.items():
            if seat not in self.halted and not (seat.role == TARGET and role.is_busy):
                self.boards[seat].count_turn()
                self._turn(seat)
        states = {seat: self.halted.get(seat) for seat in self.boards}
        readings = {seat: self.boards[seat].read(state != "kill", state == "suspend") for seat, state in states.items()}
        finding = self.watchdog.check(readings, self.now_s)
        for seat, (kind, struck_s) in self.struck.items():
            assert self.now_s - struck_s < self.timeout_s + 2, f"a {kind} of {seat} went unseen"
        if finding:
            self._recover(finding, make_report(self.layout, finding, readings, {}))
        elif (
            (trial := self.policy.rulings.on_trial) and not self.struck and self.open.isdisjoint(trial - self.advanced)
        ):
            self.policy.acquit()
            self._submit_waiting()

    def _recover(self, finding, report):
        assert self.struck, f"a false alarm: {finding.summary}"
        for seat in finding.culprits:
            assert seat in self.struck and FINDINGS[self.struck[seat][0]] == finding.kind, (finding, self.struck)
            self.seen[self.struck[seat][0]] += 1
        assert self.policy.note_crash(report["request_ids"], True, self.now_s)
        culprits = self.policy.rulings.culprits
        assert culprits <= self.poisons
        self.seen["conviction"] += len(self.open & culprits)
        self.open -= culprits
        if self.rng.random() < 0.2:
            self._watch_a_slow_load(finding.culprits)
        self._begin_epoch()

    def _watch_a_slow_load(self, replaced):
        """The ranks that are kept still show their old traces meanwhile."""
        for seat, board in self.boards.items():
            board.clear()
            board.show(Activity.LOADING if seat in replaced else Activity.CONNECTING)
        watchdog = Watchdog(self.layout, self.timeout_s, 10 * self.timeout_s)
        for second in range(4):
            finding = watchdog.check({seat: board.read() for seat, board in self.boards.items()}, second)
            assert finding is None, f"a false alarm: {finding.summary}"

    def _begin_epoch(self):
        """Messages of the old epoch are still on their way."""
        self.epoch += 1
        self.halted, self.struck, self.groups, self.advanced = {}, {}, {}, set()
        layout = self.layout
        self.watchdog = Watchdog(layout, self.timeout_s, 10 * self.timeout_s)
        self.router = Router(layout.num_groups, BLOCK, self.num_blocks)
        expert_link = FakeLink(layout.num_ranks) if layout.spreads_experts else None
        tensor_links = [
            FakeLink(layout.tensor_size) if layout.tensor_size > 1 else None for _ in range(layout.num_groups)
        ]
        for seat, board in self.boards.items():
            board.clear()
            if seat.role == TARGET:
                self.roles[seat] = self.rank_class(self, seat, tensor_links[seat.group], expert_link)
            else:
                self.roles[seat].start(Epoch(self.epoch, self.num_blocks))
            board.show(Activity.RUNNING)
        self._submit_waiting()


def simulate(seed, rank_class=FakeRank):
    """What happened, counted. A failure names the command that replays it."""
    try:
        return World(seed, rank_class).run()
    except Exception as error:
        raise AssertionError(f"{error!r}. Replay: python -m tests.simulation.run --first {seed} --seeds 1") from error
