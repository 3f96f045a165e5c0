"""Ranks that compute nothing, but enter collectives as real ones do, and write a real trace."""

from collections import deque

from outrider.engine.layout import VERIFIER, Seat
from outrider.engine.messages import Plan, Result
from outrider.engine.supervision.board import Activity
from outrider.kernels import trace as layout
from outrider.kernels.trace import Operation, Phase, Trace
from tests.simulation.transfers import FakeHolder
from tests.support.fake_device import NUM_TOKENS, FakeDevice

_TAGGED = (Operation.DISPATCH, Operation.TOKENS)


class FakeLink:
    """Collectives pair by order alone. Unequal sizes wait for ever, and equal ones of different passes corrupt."""

    def __init__(self, size):
        self.size, self.entered = size, []

    def enter(self, rank, operation, rows):
        self.entered.append((rank, (operation, rows), rank.trace.words[: layout.TAG_WORDS].tobytes()))
        if len(self.entered) == self.size and len({size for _, size, _ in self.entered}) == 1:
            entered, self.entered = self.entered, []
            is_mispaired = len({tag for *_, tag in entered}) > 1
            for each, *_ in entered:
                each.is_corrupt |= is_mispaired
                each.trace.words[layout.MISMATCH] |= is_mispaired and operation in _TAGGED
                each.resume_after(0.001)


class FakeRank:
    def __init__(self, world, seat, tensor_link, expert_link):
        self.world, self.seat, self.epoch, self.board = world, seat, world.epoch, world.boards[seat]
        self.tensor_link, self.expert_link = tensor_link, expert_link
        self.trace = Trace(self.board.trace)
        self.trace.reset(self.epoch)
        self.device = FakeDevice(world.rng, world.config.head is not None)
        self.plans, self.step, self.is_corrupt, self.request_ids = deque(), None, False, {}
        self.holder = FakeHolder(self)

    @property
    def is_busy(self):
        return self.step is not None

    def deliver(self, message):
        if message.epoch == self.epoch:
            (self.plans.append if isinstance(message, Plan) else self.holder.receive)(message)

    def tick(self):
        self.holder.tick(self.trace.words[layout.STEPS_ENDED])
        if self.step is None and self.plans:
            self.step = self._run(self.plans.popleft())
            self._resume()

    def resume_after(self, delay_s):
        self.world.after(delay_s, self._resume)

    def _resume(self):
        if self.epoch == self.world.epoch and self.seat not in self.world.halted and next(self.step, "end") == "end":
            self.step = None
            self.tick()

    def num_passes(self, plan):
        return plan.header.head_passes

    def _run(self, plan):
        header, own_rows = plan.header, sum(entry.num_tokens + entry.max_drafts for entry in plan.entries)
        self.request_ids |= {join.slot: join.request_id for join in plan.joins}
        assert header.rows == 0 or header.rows >= own_rows
        yield from self._phase(plan, Phase.FORWARD, header.rows)
        yield from self._phase(plan, Phase.VERIFY, own_rows)
        if self.seat.tensor_rank == 0:
            runs = [[(token + self.is_corrupt) % NUM_TOKENS for token in run] for run in self.device.run(plan).runs]
            counts = [entry.max_drafts for entry in plan.entries]
            result = Result(self.epoch, header.step, runs, counts, is_flagged=self.trace.saw_mismatch)
            self.world.send(self.seat, Seat(VERIFIER, self.seat.group), result)
        for _ in range(self.num_passes(plan)):
            if not self.world.strikes(self.seat, "skip"):
                yield from self._phase(plan, Phase.DRAFT, header.drafting_rows)
        self.trace.enter(header.step, Phase.ENDED)

    def _phase(self, plan, phase, rows):
        world = self.world
        self.trace.enter(plan.header.step, phase)
        if world.strikes(self.seat, "stall"):
            yield
        if world.strikes(self.seat, "raise") or world.is_poisoned(
            self.seat, [self.request_ids[e.slot] for e in plan.entries]
        ):
            world.fail(self.seat, RuntimeError("injected"))
            yield
        if world.strikes(self.seat, "compile"):
            self.board.show(Activity.COMPILING)
            yield self.resume_after(2 * world.timeout_s)
            self.board.show(Activity.RUNNING)
        # A long prefill outlasts the timeout, but shows each layer.
        for _ in range(6 if phase == Phase.FORWARD and world.strikes(self.seat, "prefill") else 0):
            self.board.count_layer()
            yield self.resume_after(world.timeout_s / 3)
        if phase == Phase.FORWARD:
            yield self.resume_after(world.rng.uniform(0.001, 0.02))
        calls = [(self.expert_link, Operation.DISPATCH)] * (phase != Phase.VERIFY)
        for link, operation in [
            *calls,
            (self.tensor_link, Operation.ALL_REDUCE if phase == Phase.FORWARD else Operation.TOKENS),
        ]:
            if link:
                self.trace.collective(operation, rows)
                yield link.enter(self, operation, rows)
