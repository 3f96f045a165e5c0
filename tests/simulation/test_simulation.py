from collections import Counter

import pytest

from tests.simulation.ranks import FakeRank
from tests.simulation.world import FINDINGS, HARMLESS, simulate


def test_all_work_finishes_and_every_fault_is_named():
    seen = sum(map(simulate, range(500)), Counter())
    assert {*FINDINGS, *HARMLESS, "abort", "preemption", "conviction", "flagged step"} == set(seen)


def test_it_catches_a_rank_that_skips_its_draft_passes_when_idle():
    class Thrifty(FakeRank):
        def num_passes(self, plan):
            return plan.header.head_passes if plan.entries else 0

    with pytest.raises(AssertionError, match=r"ran 0 of \d draft passes.*--first \d+"):
        for seed in range(20):
            simulate(seed, Thrifty)
