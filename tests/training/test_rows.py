"""The rows that reach the trainer, against transformers' states."""

from itertools import count
from statistics import mean

import pytest
import torch
from msgspec.structs import replace

from outrider.engine import SamplingParams
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.training.feed import tap
from outrider.engine.training.feed.buffer import RowBuffer
from outrider.engine.training.feed.reader import RingReader
from outrider.engine.training.feed.ring import ROWS_BEGUN, ROWS_ENDED, Ring
from outrider.models.heads.trainable.head import Windows
from tests.model.test_heads import deep  # noqa: F401
from tests.support.block_heads import save_speculators
from tests.support.engines import generate_counted, random_prompt
from tests.support.head_references import load_target
from tests.support.training import SMALL, traffic, training_llm

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.fixture
def tapped(deep, tmp_path):  # noqa: F811
    """An engine whose trainer is idle, and a function that reads its ring to the end."""

    def start(training=(), keys=(), **options):
        llm = training_llm(deep, tmp_path / "heads", training=training, keys=keys, **options)
        llm._engine._training.tick = lambda: None
        ring = Ring(llm._config, llm._engine.roles[ActorId(TARGET)].tap.ring.path)
        reader = RingReader(ring, 1000)
        return llm, ring, lambda: reader.read(0) + reader.read(9)

    return start


@torch.no_grad()
def assert_rows(target, layers, rows, tokens, first, num_prompt_tokens, temperature):
    passed = target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    assert rows.next_tokens.tolist() == tokens[first + 1 :]
    num_outputs = len(tokens) - num_prompt_tokens
    assert rows.temperatures.tolist() == pytest.approx(
        [-1] * (num_prompt_tokens - 1 - first) + [temperature] * num_outputs
    )
    expected = torch.cat([passed.hidden_states[layer] for layer in layers], -1)[0, first:]
    torch.testing.assert_close(rows.aux_states.float(), expected, atol=1e-3, rtol=1e-2)
    finals = rows.final_states[-num_outputs:].float(), passed.last_hidden_state[0, -num_outputs:]
    torch.testing.assert_close(*finals, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("is_near_the_end", [False, True], ids=["from the start", "round the ring's end"])
def test_rows_are_the_accepted_ones_through_chunks_hits_and_rejected_drafts(
    deep,  # noqa: F811
    tapped,
    tmp_path,
    monkeypatch,
    is_near_the_end,
):
    monkeypatch.setattr(tap, "WINDOW", 40)
    keys = {"model": save_speculators(tmp_path / "head", "dspark"), "lookup": "ngram", "prompt_lookup_min": 1}
    llm, ring, read = tapped(keys=keys, max_num_batched_tokens=24)
    if is_near_the_end:
        ring.header[ROWS_BEGUN] = ring.header[ROWS_ENDED] = 2 * ring.size - 70
        assert not read()
    target, prompts = load_target(deep), [random_prompt(length, length) for length in (1, 37, 60)]
    params = [SamplingParams(seed=1, temperature=each, max_tokens=30, ignore_eos=True) for each in (0, 0.5, 0)]
    # The second time, whole blocks of 16 tokens are cached.
    for firsts in ((0, 0, 20), (0, 32, 48)):
        results, counts = generate_counted(llm, prompts, params)
        assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]
        pieces = sorted(read(), key=lambda piece: int(piece.rows.runs[0]))
        for piece, prompt, result, own, first in zip(pieces, prompts, results, params, firsts, strict=True):
            tokens = prompt + result.outputs[0].token_ids
            assert_rows(
                target, llm._config.head.spec.aux_layers, piece.rows, tokens, first, len(prompt), own.temperature
            )


def test_only_some_requests_are_recorded_at_once_and_one_in_eight_is_held_out(tapped):
    llm, _, read = tapped({"max_recorded_requests": 3})
    for _ in range(4):
        llm.generate(*traffic(10, max_tokens=4))
    assert [piece.is_held_out for piece in read()] == [number % 8 == 1 for number in range(12)]


def test_under_steady_arrivals_recorded_requests_stay_neighbours_and_fill_most_places(tapped, monkeypatch):
    llm, _, _ = tapped({"max_recorded_requests": 8})
    find_spans, steps = tap.Tap._find_spans, []
    monkeypatch.setattr(tap.Tap, "_find_spans", lambda *args: steps.append(find_spans(*args)) or steps[-1])
    prompts, params = traffic(120)
    llm.generate(prompts, [each.clone(max_tokens=10 + 7 * number % 11) for number, each in enumerate(params)])
    assert max(len(spans) for spans, _ in steps) == 8
    assert mean(len(spans) for spans, _ in steps) > 5 and mean(len(ranges) for _, ranges in steps) < 2


def test_no_row_of_a_request_that_may_not_be_learnt_from_leaves_the_rank(tapped):
    llm, ring, read = tapped()
    make = llm._factory.make
    llm._factory.make = lambda *args: [replace(each, trains_head=False) for each in make(*args)]
    llm.generate(*traffic(4, max_tokens=4))
    assert not read() and not ring.aux_states.any()


def test_a_reader_that_was_overtaken_takes_no_torn_rows(tapped):
    llm, ring, read = tapped()
    llm.generate(*traffic(2, max_tokens=4))
    ring.header[ROWS_BEGUN] = ring.size + 1
    assert not read()


@pytest.mark.parametrize("slow_pass", ["forward", "extend"])
def test_a_slow_pass_is_not_taken_for_an_idle_server(tapped, tmp_path, monkeypatch, slow_pass):
    llm, ring, _ = tapped(keys={"model": save_speculators(tmp_path / "head", "dspark")})
    runner, reader, seconds = llm._engine.roles[ActorId(TARGET)]._runner, RingReader(ring, 1000), count()
    run_pass, was_idle = getattr(runner, slow_pass), []

    def is_idle_after_a_second():
        for _ in range(2):
            reader.read(next(seconds))
        return reader.is_idle

    def run_slowly(*args):
        was_idle.append(is_idle_after_a_second())
        return run_pass(*args)

    monkeypatch.setattr(runner, slow_pass, run_slowly)
    llm.generate(*traffic(1, max_tokens=4))
    assert was_idle and not any(was_idle)
    assert is_idle_after_a_second()


def test_a_trainer_that_died_at_work_disturbs_only_until_the_next_one_starts(tapped):
    llm, ring, _ = tapped()
    own = llm._engine.roles[ActorId(TARGET)].tap
    RingReader(ring, 1000).note_work(True)
    assert own.was_disturbed() and own.was_disturbed()
    RingReader(ring, 1000)
    assert own.was_disturbed() and not own.was_disturbed()


def test_the_buffer_stays_bounded_and_keeps_pieces_apart():
    buffer = RowBuffer(200, (1, 1), SMALL, torch.device("cpu"))
    for number in range(12):
        tokens = torch.arange(1000 * number, 1000 * number + 37)
        buffer.add(
            Windows(*[tokens[:, None].bfloat16()] * 2, tokens, torch.zeros(37), torch.zeros(37, dtype=torch.long))
        )
        for windows in (buffer.whole(), buffer.sample(True), buffer.sample(False)):
            is_joined = (windows.runs.diff() == 0) & (windows.temperatures[:, 1:] >= 0)
            assert (windows.next_tokens.diff()[is_joined] == 1).all() and is_joined.sum() > 30
    assert buffer.num_rows == 200 and buffer.whole().next_tokens.min() > 6000
