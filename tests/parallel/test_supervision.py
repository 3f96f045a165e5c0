"""The watchdog's rules that the simulation does not reach, the crash policy, and saved reports."""

import json
from pathlib import Path

import pytest
import torch

from outrider.engine import StartupError
from outrider.engine.config.options import WatchdogOptions, parse_options
from outrider.engine.config.parallel import DRAFT, SCHEDULER, TARGET, VERIFIER, ActorId, ParallelLayout
from outrider.engine.startup.resolve import resolve
from outrider.engine.supervision.board import AWAITED, Activity, Awaited, StatusBoard
from outrider.engine.supervision.crashes import WINDOW_S, BisectionState, CrashPolicy
from outrider.engine.supervision.hang_log import report_folder, save_report
from outrider.engine.supervision.report import make_report
from outrider.engine.supervision.watchdog import Watchdog
from outrider.kernels.trace import Operation, Phase, Trace
from outrider.models.decoder import Decoder, open_weights, weight_shapes
from outrider.models.errors import PeerLost
from outrider.models.parallel.state import ParallelState

LAYOUT = ParallelLayout(2, 2, True)
RANKS = [LAYOUT.actor_id_of(rank) for rank in range(4)]
FORMAT_1 = Path(__file__).parent / "hang-report-1.json"


@pytest.fixture
def boards():
    boards = {actor_id: StatusBoard() for actor_id in LAYOUT.actor_ids(has_draft_role=True)}
    for actor_id, board in boards.items():
        board.show(Activity.RUNNING)
        if actor_id.role == TARGET:
            Trace(board.trace).reset(1)
    return boards


def read(boards):
    return {actor_id: board.read() for actor_id, board in boards.items()}


def watch(boards, silent=(), gap_s=1):
    """The finding and its time, with a timeout of 5 s, and of 50 s for the slow."""
    watchdog = Watchdog(LAYOUT, 5, 50)
    for poll in range(100):
        for actor_id in boards.keys() - silent:
            boards[actor_id].count_tick()
        if finding := watchdog.check(read(boards), poll * gap_s):
            return finding, poll * gap_s
    return None, None


def plan(boards, num_steps, passes_each):
    for dp_rank in range(2):
        for step in range(num_steps):
            boards[ActorId(SCHEDULER, dp_rank)].show_plan(step, (step + 1) * passes_each)


def skip_in_step_418(boards):
    plan(boards, 419, 3)
    boards[ActorId(SCHEDULER, 1)].show_requests(["a", "b"])
    for rank, actor_id in enumerate(RANKS):
        trace = Trace(boards[actor_id].trace)
        for step in range(419):
            for phase in (Phase.FORWARD, *[Phase.DRAFT] * (2 if (step, rank) == (418, 1) else 3)):
                trace.enter(step, phase)
            if step < 418 or rank == 1:
                trace.enter(step, Phase.ENDED)
            else:
                trace.collective(Operation.DISPATCH, 4096)
    return watch(boards, RANKS)[0]


def test_an_idle_engine_raises_no_alarm(boards):
    assert watch(boards) == (None, None)


def test_the_sentence_for_a_skipped_pass(boards):
    assert skip_in_step_418(boards).summary == (
        "rank 1 ran 2 of 3 draft passes in step 418; ranks 0, 2, 3 wait in the expert all-to-all of pass 3"
    )


def test_a_saved_report_keeps_format_1(boards, tmp_path):
    report = make_report(LAYOUT, skip_in_step_418(boards), read(boards), {})
    saved, stored = (json.loads(path.read_text()) for path in (save_report(tmp_path, report), FORMAT_1))
    assert saved | {"time": ""} == stored | {"time": ""}
    assert next(iter(saved)) == "summary" and len(list(tmp_path.iterdir())) == 1


def test_a_start_that_never_ends_is_blamed_on_the_rank_that_loads(boards):
    for actor_id in RANKS:
        boards[actor_id].show(Activity.LOADING if actor_id == RANKS[2] else Activity.CONNECTING)
    finding, time_s = watch(boards, RANKS)
    assert (finding.summary, finding.phase, time_s) == ("rank 2 made no progress in 50 s of loading", "loading", 51)


def test_a_load_may_take_any_time_while_it_makes_progress(boards):
    watchdog = Watchdog(LAYOUT, 5, 50)
    for second in range(300):
        for actor_id, board in boards.items():
            board.show(Activity.LOADING if actor_id == RANKS[2] and second < 280 else Activity.CONNECTING)
        if second % 40 == 0:
            boards[RANKS[2]].count_layer()
        assert watchdog.check(read(boards), second) is None


def test_reading_a_tensor_is_progress(tiny):
    for folder in (Path(tiny), None):
        spec, heartbeats = resolve(parse_options({"model": tiny})).target.spec, []
        parallel = ParallelState(heartbeat=lambda heartbeats=heartbeats: heartbeats.append(1))
        Decoder(spec, open_weights(spec, folder, torch.float32, torch.device("cpu"), parallel), 8)
        assert len(heartbeats) >= len(weight_shapes(spec))


def test_a_stall_is_found_while_a_new_draft_actor_loads(boards):
    boards[ActorId(DRAFT, 0)].show(Activity.LOADING)
    finding, time_s = watch(boards, RANKS[3:])
    assert (finding.culprits, time_s) == (RANKS[3:], 6)


@pytest.mark.parametrize("raises", [False, True])
def test_a_report_from_the_start_leaves_out_the_warm_up(boards, raises):
    board = boards[RANKS[1]] = StatusBoard()
    board.show(Activity.LOADING)
    Trace(board.trace).collective(Operation.DISPATCH, 8)
    if raises:
        board.show_failure(OSError("no such file"))
    report = make_report(LAYOUT, watch(boards, RANKS[1:2])[0], read(boards), {})
    clause = "raised while loading (OSError: no such file)" if raises else "made no progress in 50 s of loading"
    assert (report["summary"], report["phase"]) == (f"rank 1 {clause}", "loading")
    assert not any(process.get("collectives") for process in report["processes"])


@pytest.mark.parametrize(("peer_fails", "time_s"), [(False, 6), (True, 1)])
def test_a_host_that_is_cut_off_is_named_as_such(boards, monkeypatch, peer_fails, time_s):
    far = [actor_id for actor_id in boards if actor_id.dp_rank == 1]
    for actor_id in far:
        last = boards[actor_id].read()._replace(is_out_of_reach=True)
        monkeypatch.setattr(boards[actor_id], "read", lambda last=last: last)
    if peer_fails:
        boards[RANKS[0]].show_failure(PeerLost("connection reset"))
    finding, found_s = watch(boards)
    assert (finding[:3], found_s) == (("disconnected", "the host of ranks 2, 3 does not answer", far), time_s)


def test_a_download_has_no_deadline_of_ours(boards):
    for actor_id, board in boards.items():
        board.show(Activity.DOWNLOADING if actor_id == RANKS[0] else Activity.STARTING)
    assert watch(boards, boards.keys()) == (None, None)


@pytest.mark.parametrize(("awaited", "culprit"), [(Awaited.DRAFTS, DRAFT), (Awaited.MASKS, VERIFIER)])
def test_a_rank_that_waits_for_another_role_is_not_the_culprit(boards, awaited, culprit):
    plan(boards, 1, 0)
    boards[RANKS[2]].words[AWAITED] = awaited
    assert watch(boards)[0].culprits == [ActorId(culprit, 1)]


def test_an_idle_rank_that_is_stuck(boards):
    finding, time_s = watch(boards, RANKS[3:])
    assert (finding.summary, finding.phase, time_s) == ("rank 3 stalled before step 0", "idle", 6)


def test_a_lost_link_with_no_other_fault(boards):
    boards[RANKS[0]].show_failure(PeerLost("a collective failed: reset\nmore"))
    assert watch(boards)[0].summary.endswith("with no other fault in sight (PeerLost: a collective failed: reset)")


def test_time_in_which_the_watchdog_stood_still_is_not_counted(boards):
    assert watch(boards, RANKS[3:], gap_s=1000)[1] == 4000


def test_an_unusable_dump_dir_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="dump_dir: cannot use"):
        report_folder(WatchdogOptions(dump_dir=str(tmp_path / "file" / "hangs")))


def crash_until_settled(policy, requests, poisons, has_committed=True):
    """The number of crashes, or None if the policy gave up."""
    for crashes in range(1000):
        while True:
            bisection = policy.bisection
            running = [each for each in requests if bisection.lets_run(each) and each not in bisection.culprits]
            if poisons.intersection(running):
                break
            if not bisection.under_test:
                return crashes
            policy.clear_suspects()
        if not policy.note_crash(running, has_committed, 0):
            return None


@pytest.mark.parametrize(
    "poisons", [{"0"}, {"37"}, {"63"}, {"5", "6"}, {"1", "40", "62"}], ids=lambda names: "+".join(sorted(names))
)
def test_culprits_are_found_by_halving_and_cost_no_restart(poisons):
    policy, requests = CrashPolicy(max_restarts=2), list(map(str, range(64)))
    assert crash_until_settled(policy, requests, poisons) <= 2 + 7 * len(poisons)
    assert policy.bisection.culprits == poisons
    assert [policy.note_crash([], True, 0) for _ in range(3)] == [True, True, False]


def test_a_newcomer_that_crashes_ahead_of_a_trial_is_tried_first():
    policy = CrashPolicy(max_restarts=9)
    for running in ("abcd", "abcd", "x", "x", "x"):
        policy.note_crash(running, True, 0)
    assert policy.bisection.culprits == {"x"}
    assert policy.bisection.under_test | policy.bisection.held == set("abcd")


def test_a_request_that_makes_tokens_between_crashes_is_no_suspect():
    policy = CrashPolicy(max_restarts=3)
    assert [policy.note_crash("a", True, 0, advancing="a") for _ in range(4)] == [True, True, True, False]
    assert policy.bisection == BisectionState()
    policy.note_crash("ab", True, 0, advancing="ab")
    policy.note_crash("ab", True, 0, advancing="a")
    assert policy.bisection.under_test | policy.bisection.held == {"b"}
    policy.note_crash("b", True, 0, advancing="b")
    assert not policy.bisection.culprits


def test_an_engine_that_never_commits_runs_out_of_restarts():
    policy = CrashPolicy(max_restarts=3)
    outcomes = [crash_until_settled(policy, [name], {name}, has_committed=False) for name in "ab"]
    assert outcomes == [3, None]


def test_old_crashes_are_forgotten():
    policy = CrashPolicy(max_restarts=1)
    assert [policy.note_crash([], True, time_s) for time_s in (0, WINDOW_S + 1, WINDOW_S + 2)] == [True, True, False]
