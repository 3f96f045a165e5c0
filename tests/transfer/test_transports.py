"""Both libraries between real processes. One process never loads both, since they disturb each other."""

import time

import numpy as np
import pytest

from tests.support.transfer_workers import DEVICE, SHAPE, RemoteHolder, whole_pool

ALL_HEADS = range(SHAPE[2])
# Over TCP, a read needs the other side to run.
TCP = {"transports": "tcp,self" + (",cuda_copy" if DEVICE == "cuda" else "")}
SCATTERED = np.random.default_rng(0).permutation(32).repeat(16)[:300] * 16 + np.arange(300) % 16
IN_ORDER = np.arange(7, 307)


@pytest.fixture(scope="module", params=["NixlConnector", "UcxConnector"])
def connector(request):
    return request.param


@pytest.fixture(scope="module")
def started(connector):
    yield (workers := [])
    for worker in workers:
        worker.kill()


@pytest.fixture
def workers(started):
    started[:] = [each for each in started if each.is_alive()]
    started += [RemoteHolder() for _ in range(3 - len(started))]
    return started


def assert_read(reader, agents, heads=ALL_HEADS, source=SCATTERED, target=IN_ORDER, **options):
    reader.clear()
    reader.begin(agents, source, target, **options)
    assert reader.outcome(30) == ("job", SHAPE[0] * len(source) * len(heads) * SHAPE[3] * 2, "")
    expected = np.zeros_like(values := reader.values())
    expected[:, target] = whole_pool()[:, source, heads.start : heads.stop].float().numpy()
    assert np.array_equal(values, expected)


@pytest.mark.parametrize("options", [{}, TCP], ids=["shared memory", "tcp"])
def test_exactly_the_named_slots_arrive(connector, workers, options):
    reader, worker, _ = workers
    reader.open(connector, ALL_HEADS, False, **options)
    agents = [worker.open(connector, ALL_HEADS, True, **options)]
    for source, target in [(SCATTERED, IN_ORDER), (IN_ORDER, SCATTERED), (IN_ORDER, IN_ORDER), (SCATTERED[:1],) * 2]:
        for size_bytes in (2**16, 2**30):
            assert_read(reader, agents, ALL_HEADS, source, target, size_bytes=size_bytes)


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (ALL_HEADS, [range(2), range(2, 4)]),
        (range(3, 4), [range(2), range(2, 4)]),
        (range(1, 2), [range(1, 2), range(1, 2)]),
    ],
    ids=["fewer ranks", "more ranks", "a shared head"],
)
def test_heads_come_from_the_ranks_that_hold_them(connector, workers, own, theirs):
    reader, *others = workers
    reader.open(connector, own, False)
    assert_read(reader, [each.open(connector, heads, True) for each, heads in zip(others, theirs, strict=True)], own)


def test_an_engine_reads_from_itself(connector, workers):
    reader = workers[0]
    reader.begin([reader.open(connector, ALL_HEADS, True)], np.arange(100), np.arange(200, 300))
    assert reader.outcome(30).failure == ""
    assert np.array_equal((values := reader.values())[:, 200:300], values[:, :100])


@pytest.mark.parametrize("resumes_early", [True, False])
def test_nothing_is_written_after_a_read_from_a_frozen_peer_is_given_up(connector, workers, resumes_early):
    reader, other, worker = workers
    reader.open(connector, ALL_HEADS, False, lease_s=60 if resumes_early else 1, **TCP)
    agents = [worker.open(connector, ALL_HEADS, True, **TCP)]
    assert_read(reader, agents)
    worker.process.suspend()
    try:
        reader.begin(agents, SCATTERED, IN_ORDER)
        assert reader.outcome(0.2) is None
        reader.abandon()
        assert reader.outcome(0.2) is None
        if resumes_early:
            worker.process.resume()
        assert reader.outcome(30).failure == "it was abandoned"
        reader.clear()
    finally:
        worker.process.resume()
    time.sleep(0.5)
    assert not reader.values().any()
    # UCX can abort a worker whose reader has gone.
    assert_read(reader, agents if resumes_early else [other.open(connector, ALL_HEADS, True, **TCP)])


def test_a_killed_peer_fails_its_read_alone(connector, workers):
    reader, healthy, doomed = workers
    reader.open(connector, ALL_HEADS, False, **TCP)
    agents = [each.open(connector, ALL_HEADS, True, **TCP) for each in (doomed, healthy)]
    assert_read(reader, agents[:1])
    doomed.process.suspend()
    reader.begin(agents[:1], SCATTERED, IN_ORDER)
    assert reader.outcome(0.2) is None
    doomed.kill()
    assert " reported " in reader.outcome(30).failure
    reader.begin(agents[:1], SCATTERED, IN_ORDER)
    assert " reported " in reader.outcome(30).failure
    assert_read(reader, agents[1:])
