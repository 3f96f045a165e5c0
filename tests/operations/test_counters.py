"""What outlives an actor, what a scheduler says of its queue, and what the autoscaler makes of it."""

from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram
from ray.serve.config import AutoscalingConfig

from outrider.deploy.autoscaling import POLICY, by_queued_tokens
from outrider.deploy.runtime.tuning import check_autoscaling, parse_tuning
from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, ActorId, ParallelLayout
from outrider.engine.messages import DepthLimit
from outrider.engine.metrics import render
from outrider.engine.supervision.ledger import ActorLedger, RankLedger
from outrider.engine.supervision.series import rank_series
from tests.support.checkpoints import ENDLESS, encode
from tests.support.engines import make_llm, random_prompt, read_metrics, speculation_with


def series_after(count):
    registry = CollectorRegistry()
    Counter("a:tokens", "", registry=registry).inc(count)
    waits = Histogram("a:waits", "", registry=registry, buckets=[1])
    for _ in range(count):
        waits.observe(2)
    return list(registry.collect())


def test_a_seats_counters_outlive_its_actors_and_late_answers():
    ledger, seen = ActorLedger(), []
    for holder, count in [("first", 5), ("first", 4), ("second", None), ("second", 2), ("third", 1)]:
        ledger.note(holder, series_after(count) if count else [])
        values = read_metrics(render(ledger.totals()))
        assert values["waits_count"] == values["waits_bucket/+Inf"] == values["waits_sum"] / 2 == values["tokens"]
        seen.append(values["tokens"])
    assert seen == [5, 5, 5, 7, 8]


@pytest.mark.parametrize(
    ("shares_experts", "expected"), [(True, [(5, 14, 14), (5, 14, 14)]), (False, [(5, 14, 14), (4, 12, 12)])]
)
def test_after_a_rebuild_ranks_that_share_steps_count_alike_again(shares_experts, expected):
    def counts(*values):
        return dict(zip(("steps", "draft_passes_begun", "draft_passes_ended"), values, strict=True))

    def note(epoch, by_rank):
        for dp_ranks in layout.lockstep_groups():
            ledger.note(dp_ranks, epoch, by_rank)

    ledger = RankLedger(layout := ParallelLayout(1, 2, shares_experts))
    note(1, {0: counts(4, 11, 10), 1: counts(3, 9, 9)})
    assert ledger.totals()[0] == counts(4, 11, 10)
    note(2, {0: counts(1, 3, 3), 1: counts(1, 3, 3)})
    assert list(ledger.totals().values()) == [counts(*each) for each in expected]


def test_a_rebuild_gives_no_draft_passes_to_a_stage_that_does_not_draft():
    ledger = RankLedger(layout := ParallelLayout(pp_size=2))
    ledger.note(range(1), 1, {0: {"steps": 4}, 1: {"steps": 3, "draft_passes_begun": 9, "draft_passes_ended": 8}})
    ledger.note(range(1), 2, {})
    samples = [each for family in rank_series(layout, ledger.totals()) for each in family.samples]
    assert [(each.labels["rank"], each.value) for each in samples if "draft_passes" in each.name] == [("1", 9)] * 2


@pytest.mark.parametrize("drafter", ["draft_model", "mtp", "eagle3"])
def test_the_ceiling_goes_to_zero_and_back_within_a_request(scripted_with, drafter):
    llm = make_llm(*scripted_with(drafter), depth=4)
    engine, tokens = llm._engine, []
    engine.submit(*llm._factory.make(encode(ENDLESS), SamplingParams(temperature=0, max_tokens=120), None))

    def next_runs(count):
        runs = []
        while len(runs) < count:
            runs += [output.token_ids for output in engine.advance()]
        tokens.extend(token for run in runs for token in run)
        return [len(run) for run in runs]

    for depth in (4, 0, 2, 4):
        engine.roles[ActorId(SCHEDULER)].deliver(DepthLimit(0, depth))
        # Two steps are in flight, and a head drafts a step ahead.
        assert next_runs(7)[4:] == [depth + 1] * 3
        assert read_metrics(llm.metrics())["draft_ceiling"] == depth
    assert set(tokens) == set(encode(ENDLESS))


def test_a_scheduler_counts_its_queue_in_tokens(tiny):
    llm = make_llm(tiny, max_num_seqs=2, max_num_batched_tokens=32, async_scheduling=False)
    engine, scheduler = llm._engine, llm._engine.roles[ActorId(SCHEDULER)]
    assert scheduler.backlog() == (0, 0, True)
    for seed in range(4):
        engine.submit(*llm._factory.make(random_prompt(100, seed), SamplingParams(max_tokens=5), None))
    engine.advance()
    assert scheduler.backlog() == (100 - 32 + 3 * 105, 0.5, False)
    assert read_metrics(llm.metrics())["queued_tokens"] == 383
    while engine.is_busy:
        engine.advance()
    assert scheduler.backlog() == (0, 0, True)


@pytest.mark.parametrize(
    ("running", "queues", "utilisations", "wanted"),
    [
        (1, [3.5], [1], 3.5),
        (1, [0.1], [1], 1),  # a full replica with a short queue adds none
        (3, [0, 0, 0], [0.6, 0.6, 0.6], 1.8 / 0.7),  # and busy ones with no queue stay
        (3, [0, 0, 0], [0, 0, 0.35], 0.5),
        (3, [0, 0], [0, 0], 3),
        (0, [], [], 3),
    ],
)
def test_the_policy(running, queues, utilisations, wanted):
    reported = {"queue": dict(enumerate(queues)), "utilisation": dict(enumerate(utilisations))}
    context = SimpleNamespace(aggregated_metrics=reported, current_num_replicas=running, target_num_replicas=3)
    assert by_queued_tokens(context)[0] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("user_config", "message"),
    [
        ({"num_speculative_tokens": 4}, "built for at most 3"),
        ({"num_speculative_tokens": -1}, "num_speculative_tokens: .* 0"),
        ({"num_speculative_token": 1}, "Did you mean num_speculative_tokens"),
        ({"target_queued_tokens": 0}, "target_queued_tokens"),
        (2, "user_config .*should be an object"),
    ],
)
def test_a_bad_user_config_is_named(user_config, message):
    with pytest.raises(StartupError, match=message):
        parse_tuning(user_config, parse_options({"model": "m", "speculative_config": speculation_with("ngram")}))


def test_autoscaling_that_could_never_work_is_refused():
    with pytest.raises(StartupError, match=POLICY):
        check_autoscaling(AutoscalingConfig(max_replicas=2))
    with pytest.raises(StartupError, match="min_replicas"):
        check_autoscaling(AutoscalingConfig(min_replicas=0, policy={"policy_function": POLICY}))
