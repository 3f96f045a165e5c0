from collections import Counter

import pytest

from outrider.actors.client.engine_client import EngineClient
from outrider.actors.client.streams import Stream
from outrider.actors.supervision.head_swaps import HeadSwaps
from outrider.engine.execution.expert_mover import ExpertMover
from outrider.engine.scheduling.plan_sender import PlanSender
from outrider.engine.scheduling.transfers import TransferTracker
from outrider.engine.supervision.crashes import CrashPolicy
from outrider.engine.supervision.watchdog import Watchdog
from outrider.engine.transfer.leases import Leases
from outrider.engine.verification.clients import ClientWatch
from tests.simulation.ranks import FakeRank
from tests.simulation.trainer import TRAINER_FAULTS
from tests.simulation.world import COUNTED, FINDINGS, HARMLESS, MISHAPS, SWAP_FAULTS, simulate


def test_all_work_finishes_and_every_fault_is_named():
    seen = sum(map(simulate, range(500)), Counter())
    others = {
        "abort",
        "conviction",
        "experts moved",
        *("resize", "failed resize", "death in a resize", "lost host", "epoch without a lost host"),
        "fault beside a rebuild",
        "flagged step",
        "full pipeline",
        "late write",
        "resent request",
        "slow load",
        "staging in a rebuild",
        "swap",
        *(f"refused {kind}" for kind in ("Submit", "Abort", "Heartbeat", "HeartbeatReply", "Outputs", "Leased")),
        *(name for each in COUNTED.values() for name in each),
    }
    assert {*FINDINGS, *HARMLESS, *MISHAPS, *SWAP_FAULTS, *TRAINER_FAULTS, *others} == set(seen)


@pytest.mark.parametrize("mistake", ["no quarantine", "no confirmation"])
def test_it_catches_a_transfer_that_trusts_too_much(monkeypatch, mistake):
    give_up, answer = TransferTracker.give_up, Leases.handle

    def give_up_and_reuse(self, request_id):
        sequence = give_up(self, request_id)
        self.settle(request_id)
        return sequence

    def confirm_anything(self, sender, ask):
        is_unknown = ask.verb == "release" and ask.lease_id not in self._leases
        return self._reply(sender, ask) if is_unknown else answer(self, sender, ask)

    if mistake == "no quarantine":
        monkeypatch.setattr(TransferTracker, "give_up", give_up_and_reuse)
    else:
        monkeypatch.setattr(Leases, "handle", confirm_anything)
    with pytest.raises(AssertionError, match="Replay"):
        for seed in range(1000):
            simulate(seed)


async def assume_swapped(self):
    self.versions = dict.fromkeys(self.versions, self._named)


async def stage_on_the_first_rank(self, head):
    await next(iter(self._ranks.values())).stage_head.remote(head.reference)


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "symptom"),
    [
        (ClientWatch, "tick", lambda _: None, "is dead, and still has requests"),
        (EngineClient, "_reconcile", lambda *_: None, "never finished"),
        (Stream, "engine_id", property(lambda self: self.request.request_id), ""),
        (CrashPolicy, "clear_suspects", lambda _: None, "never finished"),
        (HeadSwaps, "_ask_versions", assume_swapped, "KeyError"),
        (HeadSwaps, "_stage", stage_on_the_first_rank, ""),
        (PlanSender, "num_overlapped", 0, "stale token"),
        (Watchdog, "_place", lambda _, __, rank: rank.position, "stalled"),
        (ExpertMover, "adopt", lambda self, wanted: setattr(self, "version", wanted.version), "two expert maps"),
    ],
    ids=[
        "no client timeout",
        "no heartbeat reply",
        "an id used twice",
        "no acquittal",
        "a head staged too soon",
        "a head not staged",
        "a request twice in a pipeline",
        "stages compared as one",
        "an epoch without its expert map",
    ],
)
def test_it_catches_a_mistake_in_recovery(monkeypatch, owner, name, mistake, symptom):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError, match=f"{symptom}.*Replay"):
        for seed in range(2000):
            simulate(seed)


def test_it_catches_a_rank_that_skips_its_draft_passes_when_idle():
    class Thrifty(FakeRank):
        def num_passes(self, plan):
            return plan.header.head_passes if plan.entries else 0

    with pytest.raises(AssertionError, match=r"ran 0 of \d draft passes.*--first \d+"):
        for seed in range(20):
            simulate(seed, Thrifty)
