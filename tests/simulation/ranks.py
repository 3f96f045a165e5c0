"""Ranks that compute nothing, but enter collectives as real ones do, and write a real trace."""

from collections import deque

from outrider.engine.config.parallel import VERIFIER, ActorId
from outrider.engine.messages import DECODING, RequestProgress, StepPlan, StepResult
from outrider.engine.supervision.board import AWAITED, Activity, Awaited
from outrider.kernels import trace as layout
from outrider.kernels.trace import Operation, Phase, Trace
from tests.simulation.transfers import FakeHolder
from tests.support.fake_device import NUM_TOKENS, FakeDevice

_TAGGED = (Operation.DISPATCH, Operation.TOKENS, Operation.SEND)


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
    def __init__(self, world, actor_id, tp_group, ep_group, links):
        """`links` lead to the stage before and to the next."""
        self.world, self.actor_id, self.board = world, actor_id, world.boards[actor_id]
        self.epoch = world.epochs[actor_id.dp_rank]
        self.tp_group, self.ep_group, self.links = tp_group, ep_group, links
        self.num_shared, self.last_sampled = 0, {}
        self.trace = Trace(self.board.trace)
        self.trace.reset(self.epoch)
        self.device = FakeDevice(world.rng, world.config)
        self.plans, self.step, self.is_corrupt, self.request_ids = deque(), None, False, {}
        self.holder = FakeHolder(self)
        shell = world.supervisor.pool.members[actor_id].actor.body
        self.heads, self.experts, self.layer, self.num_launched = shell.heads, shell.experts, shell.layer, 0

    @property
    def is_busy(self):
        return self.step is not None

    def deliver(self, message):
        if message.epoch == self.epoch and isinstance(message, RequestProgress):
            self.num_shared = message.step + 1
        elif message.epoch == self.epoch:
            (self.plans.append if isinstance(message, StepPlan) else self.holder.receive)(message)

    def tick(self):
        self.holder.tick(self.trace.words[layout.STEPS_ENDED])
        if self.step is None and self.plans:
            plan = self.plans[0]
            is_lacking = self.actor_id.later_stages and self.num_shared < plan.header.step - plan.overlap
            self.board.words[AWAITED] = Awaited.PROGRESS if is_lacking else Awaited.NOTHING
            if is_lacking:
                return
            self.step = self._run(self.plans.popleft())
            self._resume()

    def resume_after(self, delay_s):
        self.world.after(delay_s, self._resume)

    def _resume(self):
        if (
            self.epoch == self.world.epochs[self.actor_id.dp_rank]
            and self.actor_id not in self.world.halted
            and next(self.step, "end") == "end"
        ):
            self.step = None
            self.tick()

    def num_passes(self, plan):
        return plan.header.head_passes

    def _run(self, plan):
        header, own_rows = plan.header, sum(entry.num_tokens + entry.max_drafts for entry in plan.entries)
        self.request_ids |= {new_request.request_index: new_request.request_id for new_request in plan.new_requests}
        assert not self.world.layout.is_dp_ep or header.rows >= own_rows
        self.num_launched = header.step + 1
        if header.expert_version != self.experts.version:
            yield from self._swap(self.experts, header.expert_version, "experts moved")
        self.world.check_experts(self, header.step)
        if self.actor_id.later_stages:
            yield from self._run_earlier_stage(plan)
            return
        if header.head_version != self.heads.version:
            yield from self._swap(self.heads, header.head_version, "swap")
        self.world.check_head(self, header.step)
        assert self.heads.version or not (self.world.config.training and header.head_passes)
        yield from self._phase(plan, Phase.FORWARD, header.rows)
        yield from self._phase(plan, Phase.VERIFY, own_rows)
        if self.actor_id.tp_rank == 0:
            runs = [
                [(token + self.is_corrupt) % NUM_TOKENS for token in run] for run in self.device.run(plan).sampled_ids
            ]
            counts = [entry.max_drafts for entry in plan.entries]
            result = StepResult(self.epoch, header.step, runs, counts, is_out_of_step=self.trace.saw_mismatch)
            self.world.send(self.actor_id, ActorId(VERIFIER, self.actor_id.dp_rank), result)
        for _ in range(self.num_passes(plan)):
            if not self.world.strikes(self.actor_id, "skip"):
                yield from self._phase(plan, Phase.DRAFT, header.drafting_rows)
        for actor_id in self.world.layout.ranks_of(self.actor_id.dp_rank) if self.actor_id.tp_rank == 0 else ():
            if actor_id.later_stages:
                self.world.send(self.actor_id, actor_id, RequestProgress(self.epoch, header.step, [], []))
        self.trace.enter(header.step, Phase.ENDED)

    def _swap(self, versions, version, event):
        if self.world.strikes(self.actor_id, "death in a swap"):
            self.world.halted[self.actor_id] = "kill"
            yield
        versions.use(version)
        self.world.seen[event] += 1

    def _run_earlier_stage(self, plan):
        for entry in plan.entries:
            assert entry.start != DECODING or self.last_sampled[entry.request_index] < self.num_shared, "a stale token"
        self.last_sampled |= {entry.request_index: plan.header.step for entry in plan.entries if entry.samples}
        self.world.seen["full pipeline"] += plan.overlap == self.world.layout.pp_size - 1
        yield from self._phase(plan, Phase.FORWARD, plan.header.rows)
        self.trace.collective(Operation.SEND, plan.header.rows)
        yield self.links[1].enter(self, Operation.SEND, plan.header.rows)
        self.trace.enter(plan.header.step, Phase.ENDED)

    def _phase(self, plan, phase, rows):
        world = self.world
        self.trace.enter(plan.header.step, phase)
        if world.strikes(self.actor_id, "stall"):
            yield
        if world.strikes(self.actor_id, "raise") or world.is_poisoned(
            self.actor_id, [self.request_ids[e.request_index] for e in plan.entries]
        ):
            world.fail(self.actor_id, RuntimeError("injected"))
            yield
        if phase == Phase.FORWARD and self.links[0]:
            self.trace.collective(Operation.RECEIVE, rows)
            yield self.links[0].enter(self, Operation.SEND, rows)
        if world.strikes(self.actor_id, "compile"):
            self.board.show(Activity.COMPILING)
            yield self.resume_after(2 * world.timeout_s)
            self.board.show(Activity.RUNNING)
        # A long prefill outlasts the timeout, but shows each layer.
        for _ in range(6 if phase == Phase.FORWARD and world.strikes(self.actor_id, "prefill") else 0):
            self.board.count_layer()
            yield self.resume_after(world.timeout_s / 3)
        if phase == Phase.FORWARD:
            yield self.resume_after(world.rng.uniform(0.001, 0.02))
        calls = [(self.ep_group, Operation.DISPATCH)] if phase != Phase.VERIFY else []
        for link, operation in [
            *calls,
            (self.tp_group, Operation.ALL_REDUCE if phase == Phase.FORWARD else Operation.TOKENS),
        ]:
            if link:
                self.trace.collective(operation, rows)
                yield link.enter(self, operation, rows)
