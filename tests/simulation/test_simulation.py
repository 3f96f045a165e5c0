from collections import Counter

import pytest

from outrider.engine.scheduling.transfers import TransferBooks
from outrider.engine.transfer.leases import Leases
from tests.simulation.ranks import FakeRank
from tests.simulation.world import COUNTED, FINDINGS, HARMLESS, simulate


def test_all_work_finishes_and_every_fault_is_named():
    seen = sum(map(simulate, range(500)), Counter())
    others = {
        "abort",
        "conviction",
        "flagged step",
        "late write",
        *(name for each in COUNTED.values() for name in each),
    }
    assert {*FINDINGS, *HARMLESS, *others} == set(seen)


@pytest.mark.parametrize("mistake", ["no quarantine", "no confirmation"])
def test_it_catches_a_transfer_that_trusts_too_much(monkeypatch, mistake):
    give_up, answer = TransferBooks.give_up, Leases.answer

    def give_up_and_reuse(self, request_id):
        sequence = give_up(self, request_id)
        self.settle(request_id)
        return sequence

    def confirm_anything(self, sender, ask):
        is_unknown = ask.verb == "release" and ask.lease_id not in self._leases
        return self._reply(sender, ask) if is_unknown else answer(self, sender, ask)

    if mistake == "no quarantine":
        monkeypatch.setattr(TransferBooks, "give_up", give_up_and_reuse)
    else:
        monkeypatch.setattr(Leases, "answer", confirm_anything)
    with pytest.raises(AssertionError, match="Replay"):
        for seed in range(1000):
            simulate(seed)


def test_it_catches_a_rank_that_skips_its_draft_passes_when_idle():
    class Thrifty(FakeRank):
        def num_passes(self, plan):
            return plan.header.head_passes if plan.entries else 0

    with pytest.raises(AssertionError, match=r"ran 0 of \d draft passes.*--first \d+"):
        for seed in range(20):
            simulate(seed, Thrifty)
