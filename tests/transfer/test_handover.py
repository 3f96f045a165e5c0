"""A prefill and a decode engine in one process, over real NIXL, against one engine."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from outrider.engine import SamplingParams
from outrider.engine.config.parallel import SCHEDULER, TRANSFER, ActorId
from outrider.engine.drafting.draft_model import ModelDrafter
from outrider.engine.messages import Submit
from outrider.engine.transfer.nixl_transport import NixlTransport
from tests.support.engines import GRAMMARS, generate_counted, make_llm, random_prompt, tokens_of
from tests.support.threaded import EPOCH, ids_of, layout, threaded
from tests.support.transfer_workers import DEVICE

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 100]


def sampled(seed=0, max_tokens=16, **fields):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **fields)


def transfer(connector="NixlConnector", policy="fail", **extra):
    config = {"kv_connector": connector, "kv_load_failure_policy": policy, "kv_connector_extra_config": extra}
    return {"kv_transfer_config": config}


@contextmanager
def pair(model, draft, prefill=(), decode=(), **common):
    common = transfer() | common
    with (
        threaded(model, draft, **common | dict(prefill)) as first,
        threaded(model, draft, **common | dict(decode)) as second,
    ):
        yield first, second
        # Waits until every block is free, and the schedulers audit their pools meanwhile.
        first.metrics(), second.metrics()


def lease(prefill, prompt, dp_rank=0, **fields):
    request_id = prefill.submit(prompt, sampled(max_tokens=1, **fields), dp_rank, wants_lease=True)
    prefill.run_until(lambda: request_id in prefill.leases)
    return prefill.leases[request_id]


def assert_equal_to_one_engine(model, draft, prefill, decode, lengths=LENGTHS, num_stages=0, **options):
    prompts = [random_prompt(length, 100 + length) for length in lengths]
    params = [sampled(seed, temperature=seed % 2) for seed in range(len(prompts))]
    if draft == "ngram":
        params[0] = sampled(allowed_token_ids=[5, 6])
    dp_ranks = [[index % each.config.layout.dp_size for index in range(len(prompts))] for each in (prefill, decode)]
    sources = [lease(prefill, prompt, dp_rank) for prompt, dp_rank in zip(prompts, dp_ranks[0], strict=True)]
    before = decode.metrics()
    requests = zip(prompts, params, dp_ranks[1][::-1], sources, strict=True)
    outputs = decode.finish([decode.submit(*each, source=source) for *each, source in requests])
    risen = decode.metrics() - before
    results, alone = generate_counted(make_llm(model, draft, device="cpu", **options), prompts, params)
    assert ids_of(outputs) == tokens_of(results)
    assert risen["accepted_tokens"] == alone["accepted_tokens"] and (risen["accepted_tokens"] > 0) == bool(draft)
    assert risen["prefill_tokens"] == sum(min(length, 1 + num_stages) for length in lengths)
    assert risen["kv_tokens_received"] == sum(lengths) - len(lengths)
    assert prefill.metrics()["nixl_num_kv_expired_reqs"] == 0


def hand_over_with_mtp(model, connector):
    with pair(model, "mtp", device=DEVICE, **transfer(connector)) as engines:
        assert_equal_to_one_engine(model, "mtp", *engines, num_stages=1)


def test_around_block_ends_with_a_head_over_nixl(trained):
    hand_over_with_mtp(trained[0], "NixlConnector")


def test_around_block_ends_with_a_head_over_ucx(trained):
    # This process has NIXL's copy of UCX.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(hand_over_with_mtp, trained[0], "UcxConnector").result()


@pytest.mark.parametrize("drafter", [None, "ngram", "eagle3", "dspark", "two stages"])
def test_the_other_drafters(trained, drafter_for_trained, drafter):
    draft = "mtp" if drafter == "two stages" else drafter_for_trained(drafter)
    options = {"load_format": "dummy", "hf_overrides": {"num_nextn_predict_layers": 2}} if draft == "mtp" else {}
    with pair(trained[0], draft, **options) as engines:
        num_stages = {"eagle3": 1, "two stages": 2}.get(drafter, 0)
        assert_equal_to_one_engine(trained[0], draft, *engines, [2, 17, 33, 70], num_stages, **options)


def test_a_draft_model_is_waited_for(tiny, tiny_draft, monkeypatch):
    end_step = ModelDrafter.end_step

    def read_prompt_late(self, request_indices, read_ends):
        time.sleep(0.3 * bool(read_ends))
        end_step(self, request_indices, read_ends)

    monkeypatch.setattr(ModelDrafter, "end_step", read_prompt_late)
    with pair(tiny, tiny_draft, device=DEVICE) as engines:
        assert_equal_to_one_engine(tiny, tiny_draft, *engines, [90])


@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2), (2, 6), (6, 1)])
def test_other_tensor_parallel_and_block_sizes(tiny, tiny_draft, first, second):
    """The model has two KV heads."""
    with pair(tiny, tiny_draft, layout(tp=first), layout(tp=second) | {"block_size": 4}) as engines:
        assert_equal_to_one_engine(tiny, tiny_draft, *engines, [17, 50])


@pytest.fixture(scope="module")
def plain(trained):
    llm = make_llm(trained[0], device="cpu")
    return lambda prompt, params: tokens_of(llm.generate(prompt, params))


@pytest.fixture
def reads(monkeypatch):
    """While `may_end` is clear, a read that has begun stays in flight."""
    read, may_end, has_begun = NixlTransport.read, threading.Event(), threading.Event()

    def held_back(self, peer, chunk):
        has_begun.set()
        begun = []

        def has_ended():
            if may_end.is_set() and not begun:
                begun.append(read(self, peer, chunk))
            return bool(begun) and begun[0]()

        return has_ended

    monkeypatch.setattr(NixlTransport, "read", held_back)
    yield has_begun, may_end
    may_end.set()


@pytest.mark.parametrize("tp", [1, 2])
def test_groups_that_share_experts_and_one_that_only_waits_for_kv(trained, plain, reads, tp):
    has_begun, may_end = reads
    with pair(trained[0], "mtp", layout(1, 2, True), layout(tp, 2, True)) as (prefill, decode):
        prompt = random_prompt(40)
        waiting = decode.submit(prompt, sampled(), 1, source=lease(prefill, prompt, 1))
        assert has_begun.wait(60)
        assert ids_of(decode.generate([[5]], [sampled()], [0])) == plain([5], sampled())
        assert not decode.outputs[waiting]
        beside = decode.submit(random_prompt(110), sampled(), 0)
        may_end.set()
        assert ids_of(decode.finish([waiting, beside])) == plain([prompt, random_prompt(110)], sampled())
        assert_equal_to_one_engine(trained[0], "mtp", prefill, decode, [16, 17, 33, 60], num_stages=1)


@pytest.fixture(scope="module")
def running(trained):
    small = {"num_blocks": 9, **transfer(policy="recompute", kv_lease_duration=3)}
    with pair(trained[0], "mtp", **small) as engines:
        yield engines


@pytest.fixture
def engines(running):
    """With a function that gives how far their metrics rose, once every block is free."""
    before = [each.metrics() for each in running]
    return *running, lambda index: running[index].metrics() - before[index]


def gauge(engine, name):
    return engine.roles[ActorId(SCHEDULER)].registry.get_sample_value(
        name, {"model_name": engine.config.model_name, "engine": "0"}
    )


def test_blocks_that_decode_holds_are_not_sent(engines, plain):
    prefill, decode, risen = engines
    shared = random_prompt(40, 1)
    decode.generate([shared], [sampled()])
    prompt = shared + random_prompt(10, 2)
    assert ids_of(decode.finish([decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))])) == plain(
        prompt, sampled()
    )
    # Two layers and the head, with 16 rotary and 24 latent numbers a token.
    assert (risen(1)["kv_tokens_received"], risen(1)["nixl_bytes_transferred_sum"]) == (17, 17 * 3 * 40 * 4)


def test_the_choices_of_a_prompt_share_one_transfer(engines, plain):
    prefill, decode, risen = engines
    prompt = random_prompt(35, 3)
    first, *others = decode.factory.make(prompt, SamplingParams(seed=0, n=3, max_tokens=8, **GRAMMARS[0]), 16)
    for request in (replace(first, source=lease(prefill, prompt)), *others):
        decode.mail[ActorId(SCHEDULER)].put(Submit(EPOCH, request, "client"))
    expected = [plain(prompt, SamplingParams(seed=seed, max_tokens=8, **GRAMMARS[0]))[0] for seed in range(3)]
    assert ids_of(decode.finish([each.request_id for each in (first, *others)])) == expected
    assert risen(1)["kv_tokens_received"] == 34 and risen(1)["prefill_tokens"] <= 2 + 2 * 4


def test_a_scored_prompt_is_computed_and_its_lease_released(engines):
    prefill, decode, risen = engines
    prompt = random_prompt(20, 4)
    [output] = decode.finish([decode.submit(prompt, sampled(prompt_logprobs=0), 0, source=lease(prefill, prompt))])
    assert len(output.prompt_logprobs) == 19 and not risen(0)["nixl_num_kv_expired_reqs"]


@pytest.mark.parametrize("change", ["prompt", "salt"])
def test_a_lease_answers_only_to_its_own_prompt(engines, plain, change):
    prefill, decode, risen = engines
    prompt = random_prompt(40, len(change))
    source = lease(prefill, prompt, cache_salt=change)
    other = ([*prompt[:-1], 1], sampled(cache_salt=change)) if change == "prompt" else (prompt, sampled())
    assert ids_of(decode.finish([decode.submit(*other, 0, source=source)])) == plain(*other)
    assert (risen(1)["nixl_num_failed_transfers"], risen(1)["kv_tokens_received"]) == (1, 0)
    assert risen(0)["nixl_num_kv_expired_reqs"] == 1, "nor can another request end it"


def test_decode_is_late_and_the_blocks_were_reused(engines, plain):
    prefill, decode, risen = engines
    source = lease(prefill, prompt := random_prompt(60, 7))
    assert risen(0)["nixl_num_kv_expired_reqs"] == 1
    prefill.generate([random_prompt(126, 8)], [sampled(max_tokens=1)])
    assert ids_of(decode.finish([decode.submit(prompt, sampled(), 0, source=source)])) == plain(prompt, sampled())
    assert (risen(1)["nixl_num_failed_transfers"], risen(1)["prefill_tokens"]) == (1, 60)


def test_the_lease_ends_and_its_blocks_are_reused_under_a_read(engines, plain, reads):
    (prefill, decode, risen), (has_begun, may_end) = engines, reads
    source = lease(prefill, prompt := random_prompt(60, 9))
    request_id = decode.submit(prompt, sampled(), 0, source=source)
    assert has_begun.wait(60)
    broker = decode.roles[ActorId(TRANSFER)]
    broker._fetches._fetches[request_id].renewal_period_s = broker._fetches._fetches[request_id].asked_s = 1e9
    prefill.roles[ActorId(TRANSFER)]._leases._leases[source.lease_id].expires_s = 0
    prefill.generate([random_prompt(126, 10)], [sampled(max_tokens=1)])
    may_end.set()
    assert ids_of(decode.finish([request_id])) == plain(prompt, sampled())
    assert (risen(1)["nixl_num_failed_transfers"], risen(1)["kv_tokens_received"]) == (1, 0)


def test_a_read_that_never_ends_is_quarantined_and_then_cut_off(engines, plain, reads):
    prefill, decode, risen = engines
    # Too long for the pool to hold it twice.
    prompt = random_prompt(100, 11)
    request_id = decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))
    decode.run_until(lambda: gauge(decode, "outrider:kv_blocks_quarantined") == 7)
    assert ids_of(decode.finish([request_id])) == plain(prompt, sampled())
    assert risen(1)["nixl_num_failed_transfers"] == 1


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_cancel_frees_both_pools(engines, reads, when):
    (prefill, decode, risen), (has_begun, may_end) = engines, reads
    hog = random_prompt(100, 20 + len(when) + ord(when[0]))
    request_id = decode.submit(hog, sampled(max_tokens=28), 0, source=lease(prefill, hog))
    assert has_begun.wait(60)
    if when == "before":
        queued = decode.submit(prompt := hog[::-1][:30], sampled(), 0, source=lease(prefill, prompt))
        decode.abort(queued, 0)
    elif when == "after":
        may_end.set()
        decode.run_until(lambda: decode.outputs[request_id])
    decode.abort(request_id, 0)
    decode.run_until(lambda: gauge(decode, "outrider:kv_blocks_quarantined") == 7 * (when != "after"))
    may_end.set()
    assert risen(0)["nixl_num_kv_expired_reqs"] == risen(1)["nixl_num_failed_transfers"] == 0


def test_a_lease_is_renewed_while_its_request_waits_for_room(trained, plain, reads):
    (has_begun, may_end), prompts = reads, [random_prompt(100, 30), random_prompt(100, 31)]
    with pair(trained[0], "mtp", transfer(kv_lease_duration=2), {"num_blocks": 9}) as (prefill, decode):
        ids = [decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt)) for prompt in prompts]
        time.sleep(5)
        may_end.set()
        assert has_begun.is_set() and ids_of(decode.finish(ids)) == plain(prompts, sampled())
        assert decode.metrics()["kv_tokens_received"] == 198


@pytest.mark.parametrize(
    ("change", "cause", "is_safe"),
    [
        ({"dtype": "bfloat16"}, "dtype is 'bfloat16' here and 'float32' there", False),
        ({"load_format": "dummy"}, "weights is 'random' here", False),
        ({"hf_overrides": {"rope_theta": 5.0}}, "rope is", False),
        ({"served_model_name": "other"}, "model name is 'other' here", True),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}, "drafter is 'mtp ", True),
    ],
)
def test_the_handshake_names_what_differs(trained, plain, change, cause, is_safe):
    prompt = random_prompt(40)
    with threaded(trained[0], **transfer()) as prefill:
        for is_strict in (True, False):
            with threaded(trained[0], **transfer(enforce_handshake_compat=is_strict), **change) as decode:
                [output] = decode.finish([decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))])
                if is_safe and not is_strict:
                    assert [output.token_ids] == plain(prompt, sampled())
                else:
                    assert output.finish_reason == "error" and cause in output.stop_reason
                decode.metrics(), prefill.metrics()
