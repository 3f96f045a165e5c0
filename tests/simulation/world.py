"""The real control roles, watchdog, engine group and ingress client, on a fake clock, channels and ranks.

Transfers run between the groups of one engine, each of which both prefills and decodes.
"""

import asyncio
import dataclasses
import logging
import random
from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from functools import lru_cache, partial
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace
from tokenizers import Tokenizer, models

from outrider.actors.client import engine_client
from outrider.actors.client.streams import request_id_of
from outrider.actors.supervision import (
    elastic,
    expert_balancer,
    head_swaps,
    supervisor,
    trainer_keeper,
    watchdog,
    watchdog_handle,
)
from outrider.engine.config.engine_config import EngineConfig, HeadSource, ModelSource
from outrider.engine.config.options import WatchdogOptions, parse_options
from outrider.engine.config.parallel import DRAFT, SCHEDULER, TARGET, TRANSFER, VERIFIER, ActorId
from outrider.engine.config.training import TrainingSpec
from outrider.engine.config.transfer import CompatibilityProfile
from outrider.engine.messages import DepthByRequest, DraftLengths, Submit
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.startup.assembly import create_role
from outrider.engine.supervision import hang_log
from outrider.engine.supervision.board import Activity, StatusBoard
from outrider.engine.supervision.watchdog import POLL_S
from outrider.engine.transfer.messages import PeerMessage
from outrider.engine.verification import clients
from outrider.models.errors import PeerLost
from outrider.models.heads.spec import HeadSpec
from tests.simulation.actor_pool import FakeActor, FakeActorPool, FakeProbe
from tests.simulation.ingress import DEPTH, LEASE_S, MAX_LEN, Ingress
from tests.simulation.loop import VirtualLoop
from tests.simulation.ranks import FakeLink, FakeRank
from tests.simulation.trainer import TRAINER_FAULTS
from tests.support.fake_device import BLOCK, NUM_TOKENS, fake_spec

# Scaled to requests that last a fraction of a second. A channel that is only slow then passes for a lost ingress too.
HEARTBEAT_PERIOD_S, CLIENT_TIMEOUT_S, SLOWEST_MESSAGE_S = 0.05, 0.2, 0.3
MISHAPS = ("lost ingress", "full channel", "lost watchdog")
LAYOUTS = [
    (1, 1, False),
    (2, 1, False),
    (1, 2, False),
    (2, 1, True),
    (1, 2, True),
    (1, 2, True),
    (2, 2, True),
    (1, 3, True),
    (1, 1, False, 2),
    (1, 1, False, 3),
    (2, 1, False, 2),
    (1, 2, True, 2),
    (1, 2, False, 2),
]
CACHES = ("full", "full", "mixed", "recurrent")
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
MAX_DP_SIZE = 4
SWAP_FAULTS = {"death in a swap": "died", "death in staging": "died"}


# Keeping every cast takes gigabytes, and saves no time.
@lru_cache(32)
def cast_for(
    sizes, max_batch_rows, steps_in_flight, graph_sizes, cache_kind, has_transfers, trains=False, balances=False
):
    """Roles outlive epochs, and so they can outlive seeds."""
    names = ("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel", "pipeline_parallel_size")
    given = {
        "block_size": BLOCK,
        "max_num_seqs": 4,
        "max_prefill_step_ms": 5,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": DEPTH, "enable_adaptive_verification": False},
    }
    if has_transfers:
        given["kv_transfer_config"] = {"kv_connector_extra_config": {"kv_lease_duration": LEASE_S}}
    if trains:
        given["speculative_config"] |= {"method": "eagle3", "online_training": {"output_directory": "unused"}}
    if balances and sizes[2]:
        given |= {
            "enable_eplb": True,
            "eplb_config": {"window_size": 2, "step_interval": 3, "num_redundant_experts": 4},
        }
        if sizes[1] > 1 and not (sizes[3:] or has_transfers or trains):
            given |= {"enable_elastic_ep": True, "elastic_ep_max_dp_size": MAX_DP_SIZE}
    options = parse_options({"model": "m", **given, **dict(zip(names, sizes, strict=False))})
    steps_in_flight += options.pipeline_parallel_size - 1
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(NUM_TOKENS)}, "0"))
    target = ModelSource(fake_spec(cache_kind), None, MAX_LEN)
    head = HeadSource(HeadSpec("", SimpleNamespace(max_positions=MAX_LEN, experts=None)), None)
    limits = (max_batch_rows, steps_in_flight, graph_sizes, frozenset(), tokenizer.to_str())
    config = EngineConfig(
        options, target, None, "cpu", "float32", *limits, head=head, profile=CompatibilityProfile({}, "", "")
    )
    config = dataclasses.replace(config, training=TrainingSpec(options.training, {}, None) if trains else None)
    cast = SimpleNamespace(config=config, world=None)
    cast.boards = {actor_id: StatusBoard() for actor_id in options.at_largest.layout.actor_ids(False, has_transfers)}

    def post(actor_id):
        return RoleContext(
            actor_id, lambda *args: cast.world.send(actor_id, *args), cast.boards[actor_id], lambda: cast.world.now_s
        )

    cast.roles = {
        actor_id: create_role(cast.config, post(actor_id)) for actor_id in cast.boards if actor_id.role != TARGET
    }
    return cast


async def at_once(function, *args):
    return function(*args)


class World:
    timeout_s, ready_timeout_s = 1.0, 3.0

    def __init__(self, seed, rank_class=FakeRank):
        self.rng, self.rank_class, self.seen = (rng := random.Random(seed)), rank_class, Counter()
        self.has_transfers = rng.random() < 0.4
        choices = [*map(rng.choice, (LAYOUTS, [6, 64], [1, 2, 2], [(), (4, 16)], CACHES))]
        cast = cast_for(*choices, self.has_transfers, not self.has_transfers and rng.random() < 0.4, rng.random() < 0.5)
        cast.world, self.config, self.boards, self.roles = self, cast.config, cast.boards, dict(cast.roles)
        self.num_blocks = cast.config.cache.request_blocks(MAX_LEN) + rng.choice([0, 3, 32])
        self.pool, self.scalings, self.wanted_size = cast.config, set(), cast.config.layout.dp_size
        self.loop, self.errors, self.num_due = VirtualLoop(), [], 0
        self.channels, self.channel_ends, self.full_until_s = defaultdict(deque), {}, {}
        self.epochs, self.fault, self.struck, self.halted = {}, None, {}, {}
        self.ingresses, self.users, self.poisons = {}, {}, set()
        self.trainer, self.head_by_step, self.experts_by_step = None, {}, {}

    @property
    def now_s(self):
        return self.loop.time()

    @property
    def layout(self):
        return self.pool.layout

    @property
    def is_resizing(self):
        return bool(self.supervisor.elastic and self.supervisor.elastic.endpoint.is_resizing)

    def _present_roles(self):
        return [(actor_id, role) for actor_id, role in self.roles.items() if actor_id.dp_rank < self.layout.dp_size]

    def after(self, delay_s, action):
        def act():
            self.num_due -= 1
            action()

        self.num_due += 1
        self.loop.call_later(delay_s, act)

    def run(self):
        before = self._count_metrics()
        with ExitStack() as stack:
            for module, fakes in self._fakes().items():
                stack.enter_context(patch.multiple(module, **fakes))
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
            self.loop.set_exception_handler(lambda _, context: self.errors.append(context["exception"]))
            stack.enter_context(asyncio.Runner(loop_factory=lambda: self.loop)).run(self._live())
        return self.seen + (self._count_metrics() - before)

    def _fakes(self):
        """Only what touches Ray, a process, a file or a real length of time."""
        probe, ray = partial(FakeProbe, self), SimpleNamespace(kill=lambda actor: None)

        def place(actor_class, bundle, *args):
            self.watchdog = FakeActor(actor_class(*args))
            return self.watchdog

        return {
            supervisor: {"ActorPool": lambda *_: FakeActorPool(self)},
            watchdog_handle: {
                "create_actor": place,
                "Probe": probe,
                "ray": ray,
                "ready_timeout_s": lambda: self.ready_timeout_s,
            },
            expert_balancer: {"POLL_S": 0.01, "asyncio": SimpleNamespace(**vars(asyncio) | {"to_thread": at_once})},
            elastic: {"POLL_S": 0.02, "_HOST_WAIT_S": 0.3, "_REGROW_PAUSE_S": 0.5},
            head_swaps: {"POLL_S": 0.02, "_RETRY_S": 0.2},
            trainer_keeper: {"POLL_S": 0.02, "_FIRST_PAUSE_S": 0.05, "_PATIENCE": 0.3},
            watchdog: {"Probe": probe, "this_process": tuple},
            hang_log: {"save_report": self._judge_report},
            engine_client: {"HEARTBEAT_PERIOD_S": HEARTBEAT_PERIOD_S},
            clients: {"CLIENT_TIMEOUT_S": CLIENT_TIMEOUT_S},
        }

    async def _live(self):
        """Until all work is done and nothing is left to report."""
        settings = WatchdogOptions(timeout=self.timeout_s, max_restarts=self._plan())
        options = self.config.options.model_copy(update={"watchdog_config": settings})
        self.supervisor = supervisor.EngineSupervisor(options, False, "", {"replica": "replica"})
        await self.supervisor.start()
        self._start_ingress()
        while (
            self.num_due
            or self.users
            or self.struck
            or self.halted
            or self._has_blocks_out()
            or self._lacks_trainer()
            or self.scalings
            or self.layout.dp_size != self.wanted_size
        ):
            await asyncio.sleep(POLL_S)
            self._poll()
            assert self.now_s < 300, f"requests {sorted(self.users)} never finished, or blocks leaked"

    def _plan(self):
        """Returns the most restarts that the plan can need."""
        rng = self.rng
        arrival_s, has_poison = 0.001, rng.random() < 0.1
        for number in range(rng.randint(1, 10)):
            arrival_s += rng.choice([0, 0, 0, 0, 0.01, 0.05, 0.3])
            self.after(arrival_s, partial(self._arrive, str(number), has_poison and rng.random() < 0.3))
        for _ in range(num_faults := 0 if has_poison else rng.randrange(3)):
            self.after(rng.uniform(0.001, arrival_s + 0.1), self._plant_fault)
        for _ in range(rng.choice([0, 0, 1, 3])):
            self.after(rng.uniform(0.001, arrival_s + 0.2), self._plant_mishap)
        for _ in range(rng.choice([0, 12])):
            self.after(rng.uniform(0.001, arrival_s + 0.2), self._recommend_depths)
        for _ in range(8 if self.config.training else 0):
            self.after(rng.uniform(0.001, arrival_s + 0.4), self._disturb_trainer)
        for _ in range(rng.randrange(5) if self.config.options.enable_elastic_ep else 0):
            self.after(
                rng.uniform(0.001, arrival_s + 0.4), lambda: self.scalings.add(asyncio.create_task(self._scale()))
            )
        return 50 if has_poison else num_faults

    async def _scale(self):
        """Whether it works or not, it may cost no request and no restart."""
        size = self.rng.randint(2, MAX_DP_SIZE)
        try:
            await self.supervisor.elastic.scale(size, 1)
            assert self.layout.dp_size == size
            self.seen["resize"] += size != self.wanted_size
            self.wanted_size = size
        except elastic.ScaleFailed:
            self.seen["failed resize"] += 1
        except Exception as error:
            self.errors.append(error)
        self.scalings.remove(asyncio.current_task())

    def _lose_host(self):
        dp_rank = self.rng.randrange(1, self.layout.dp_size)
        self.pool.bundles.there_s[dp_rank] = self.now_s + self.rng.choice([0.1, 2, 4])
        for actor_id in self.actor_ids([dp_rank]):
            self.halted[actor_id], self.struck[actor_id] = "kill", ("kill", self.now_s)
        self.seen["lost host"] += 1

    def _disturb_trainer(self):
        """None of this may cost a restart of the engine."""
        trainer = self.trainer.body
        if trainer.fault not in (None, "full disk"):
            return
        if self.rng.random() < 0.8:
            trainer.version += 1
        else:
            trainer.fault = self.rng.choice(TRAINER_FAULTS)
            self.trainer.is_dead |= trainer.fault == "trainer dies"
            self.seen[trainer.fault] += 1

    def _lacks_trainer(self):
        return self.trainer is not None and self.trainer.body.fault not in (None, "full disk")

    def check_head(self, rank, step):
        """All ranks of a lockstep group run a step with one head, and none goes back to an older one."""
        version = self.head_by_step.setdefault((rank.epoch, step), rank.heads.version)
        assert rank.heads.version == version >= self.head_by_step.get((rank.epoch, step - 1), 0), "two heads in a step"

    def check_experts(self, rank, step):
        placement = self.experts_by_step.setdefault((rank.epoch, step), rank.layer.placement)
        assert rank.layer.placement == placement, "two expert maps in a step"

    def _start_ingress(self):
        name = f"ingress {len(self.ingresses)}"
        self.ingress = self.ingresses[name] = Ingress(self, name)

    def _arrive(self, request_id, is_poison):
        def leave(user):
            del self.users[request_id]
            if not user.cancelled():
                user.result()

        self.poisons.update([request_id] if is_poison else [])
        self.users[request_id] = self.ingress.arrive(request_id, is_poison)
        self.users[request_id].add_done_callback(leave)

    def _recommend_depths(self):
        """As a draft role would, for any depths at any time."""
        rng = self.rng
        depths = DepthByRequest(
            rng.randint(0, DEPTH), {name: rng.randint(0, DEPTH) for name in sorted(self.users)[::2]}
        )
        to = ActorId(SCHEDULER, rng.randrange(self.layout.dp_size))
        self.send(ActorId(DRAFT), to, DraftLengths(self.epochs.get(to.dp_rank, 0), depths, DepthByRequest()))

    def _has_blocks_out(self):
        pools = (role._pool for actor_id, role in self._present_roles() if actor_id.role == SCHEDULER)
        return any(pool.num_available < self.num_blocks for pool in pools)

    def _count_metrics(self):
        counts = Counter()
        for actor_id, role in self.roles.items():
            for event, name in COUNTED.get(actor_id.role, {}).items():
                counts[event] += int(getattr(role._metrics, name)._value.get())
        return counts

    def send(self, sender, to, message):
        """Each channel keeps its order, and is now and then slow. One that is full refuses the message."""
        if isinstance(message, PeerMessage):
            to, message = ActorId(TRANSFER, int(to.split()[-1])), replace(message, sender=str(sender.dp_rank))
        elif isinstance(to, ActorId) and to.role == DRAFT:
            # `_recommend_depths` stands in for it.
            return True
        if self.now_s < self.full_until_s.get((sender, to), 0):
            self.seen[f"refused {type(message).__name__}"] += 1
            return False
        self.seen["resent request"] += isinstance(message, Submit) and "~" in message.request.request_id
        delay_s = self.rng.uniform(0, 0.002 if self.rng.random() < 0.99 else SLOWEST_MESSAGE_S)
        end_s = self.channel_ends[sender, to] = max(self.channel_ends.get((sender, to), 0), self.now_s + delay_s)
        (channel := self.channels[sender, to]).append(message)
        self.after(end_s - self.now_s, lambda: self.turn(to, channel.popleft()))
        return True

    def turn(self, actor_id, message=None):
        if actor_id in self.ingresses:
            self.ingresses[actor_id].deliver(message)
        elif actor_id not in self.halted and actor_id.dp_rank < self.layout.dp_size:
            try:
                if message:
                    self.roles[actor_id].deliver(message)
                self.roles[actor_id].tick()
            except PeerLost as error:
                self.seen["flagged step"] += 1
                self.fail(actor_id, error)

    def _plant_mishap(self):
        """None of these may cost a restart, or a request of a living ingress."""
        rng, kind = self.rng, self.rng.choice(MISHAPS)
        if kind == "lost ingress":
            self.ingress.die()
            self._start_ingress()
        elif kind == "full channel":
            name, roles = self.ingress.local_address, [SCHEDULER, VERIFIER, *([TRANSFER] if self.has_transfers else [])]
            actor_id = ActorId(rng.choice(roles), rng.randrange(self.layout.dp_size))
            ends = (name, actor_id) if actor_id.role == SCHEDULER else (actor_id, name)
            self.full_until_s[ends] = self.now_s + rng.choice([0.02, 0.1, 0.5])
        else:
            self.watchdog.is_dead = True
        self.seen[kind] += 1

    def _plant_fault(self):
        """One at a time in each lockstep group."""
        busy = {actor_id.dp_rank for actor_id in (*self.struck, *self.halted)}
        groups = [group for group in self.layout.lockstep_groups() if busy.isdisjoint(group)]
        if self.fault or not groups:
            return
        if self.config.options.enable_elastic_ep and self.rng.random() < 0.5:
            return self._lose_host()
        self.seen["fault beside a rebuild"] += bool(busy)
        actor_ids = self.actor_ids(self.rng.choice(groups))
        swaps = self.config.training or self.layout.uses_eplb
        kind = self.rng.choice([*FINDINGS, *HARMLESS, *([*SWAP_FAULTS] * 3 if swaps else ())])
        ranks = [actor_id for actor_id in actor_ids if actor_id.role == TARGET]
        if kind in ("kill", "suspend", "freeze"):
            actor_id = self.rng.choice(actor_ids)
            self.halted[actor_id], self.struck[actor_id] = kind, (kind, self.now_s)
        else:
            self.fault = (self.rng.choice(ranks), kind)

    def strikes(self, actor_id, kind):
        if self.fault != (actor_id, kind) or self.rng.random() < 0.5:
            return False
        self.fault = None
        if kind in HARMLESS:
            self.seen[kind] += 1
            # No second fault while this one lasts, or the watchdog's wait would count as delay.
            self.fault = (actor_id, "spent")
        else:
            self.struck[actor_id] = (kind, self.now_s)
        return True

    def is_poisoned(self, actor_id, request_ids):
        if is_poisoned := actor_id.tp_rank == 0 and not self.poisons.isdisjoint(map(request_id_of, request_ids)):
            self.struck[actor_id] = ("raise", self.now_s)
        return is_poisoned

    def fail(self, actor_id, error):
        self.boards[actor_id].show_failure(error)
        self.halted[actor_id] = "failed"

    def _poll(self):
        for actor_id, role in self._present_roles():
            if actor_id not in self.halted and not (actor_id.role == TARGET and role.is_busy):
                self.boards[actor_id].count_tick()
                self.turn(actor_id)
        if self.errors:
            raise self.errors[0]
        assert not self.supervisor.failure, self.supervisor.failure
        # A new watchdog starts its clocks anew, and the loss of the last shows only when its call ends.
        patience_s = self.timeout_s + 2 + self.seen["lost watchdog"] * (self.timeout_s + 1)
        for actor_id, (kind, struck_s) in self.struck.items():
            assert self.now_s - struck_s < patience_s, f"a {kind} of {actor_id} went unseen"
        for actor_id, role in self._present_roles() if not self.halted else ():
            for name in role._reply_addresses.values() if actor_id.role == VERIFIER else ():
                # Its last message and the abort each cross two channels.
                limit_s, died_s = CLIENT_TIMEOUT_S + 4 * SLOWEST_MESSAGE_S + POLL_S, self.ingresses[name].died_s
                assert died_s is None or self.now_s - died_s < limit_s, f"{name} is dead, and still has requests"

    def _judge_report(self, folder, report):
        if report["recovery"] or report["culprits"] == ["the watchdog"]:
            return
        assert self.struck, f"a false alarm: {report['summary']}"
        struck = {self.layout.name(actor_id): kind for actor_id, (kind, _) in self.struck.items()}
        for name in report["culprits"]:
            assert name in struck and (FINDINGS | SWAP_FAULTS)[struck[name]] == report["kind"], (
                report["summary"],
                struck,
            )
            self.seen[struck[name]] += 1

    def actor_ids(self, dp_ranks):
        return [actor_id for actor_id in self.boards if actor_id.dp_rank in dp_ranks]

    def begin_epoch(self, dp_ranks, head_version, expert_map):
        """Messages of the old epoch are still on their way."""
        epoch, layout = 1 + max(self.epochs.values(), default=0), self.layout
        self.epochs |= dict.fromkeys(dp_ranks, epoch)
        self.seen["epoch without a lost host"] += layout.dp_size < self.wanted_size and not self.scalings
        self.halted = {actor_id: each for actor_id, each in self.halted.items() if actor_id.dp_rank not in dp_ranks}
        ep_groups, tp_groups, links = (
            defaultdict(lambda size=size: FakeLink(size) if size > 1 else None)
            for size in (layout.ep_size, layout.tp_size, 2)
        )
        for actor_id in self.actor_ids(dp_ranks):
            self.boards[actor_id].clear()
            if actor_id.role == TARGET:
                stage, (_, dp_rank, tp_rank, _) = layout.pp_rank(actor_id), actor_id
                own = [links[dp_rank, tp_rank, to] if 0 < to < layout.pp_size else None for to in (stage, stage + 1)]
                self.roles[actor_id] = self.rank_class(self, actor_id, tp_groups[dp_rank, stage], ep_groups[stage], own)
                self.roles[actor_id].heads.use(0 if actor_id.later_stages else head_version)
                self.roles[actor_id].experts.adopt(expert_map)
            else:
                self.roles[actor_id].start(
                    Epoch(
                        epoch, self.num_blocks, head_version=head_version, expert_map=expert_map, dp_size=layout.dp_size
                    )
                )
            self.boards[actor_id].show(Activity.RUNNING)
        return epoch


def simulate(seed, rank_class=FakeRank):
    """What happened, counted. A failure names the command that replays it."""
    try:
        return World(seed, rank_class).run()
    except Exception as error:
        raise AssertionError(f"{error!r}. Replay: python -m tests.simulation.run --first {seed} --seeds 1") from error
