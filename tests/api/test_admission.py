"""What an ingress takes on at once: sequences, tokens and compiles."""

import asyncio
import subprocess
import threading

import pytest

from outrider.deploy.api.server import admission
from outrider.engine.requests import grammars
from outrider.engine.text.prompts import PromptEncoder
from tests.support.local_api import run_with_api, until

LONG_CONTEXT = {"hf_overrides": {"max_position_embeddings": 2048}, "max_model_len": 2048}


def complete(api, key=None, **body):
    return api.call("POST", "/v1/completions", key, **{"prompt": ">", "max_tokens": 2, **body})


def test_the_429_counts_sequences(scripted):
    async def scenario(api):
        api.is_paused = True
        held = [complete(api, prompt=[">", "#"], n=4)]
        await until(lambda: len(api.submitted) == 8)
        refused = await complete(api, n=3)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        held.append(complete(api, n=2))
        await until(lambda: len(api.submitted) == 10)
        assert (await api.call("POST", "/tokenize", prompt="a")).status_code == 429
        api.is_paused = False
        assert [each.status_code for each in await asyncio.gather(*held)] == [200, 200]
        assert (await complete(api, n=12)).status_code == 200, "alone, it could never get in otherwise"
        assert (api.gate.num_sequences, api.gate.num_tokens) == (0, 0)

    run_with_api(scenario, scripted, max_num_queued_reqs=10)


def test_the_429_counts_tokens_until_their_first_output(scripted):
    async def scenario(api):
        api.is_paused = True
        endless = complete(api, prompt="~" * 40, n=2, max_tokens=80)
        await until(lambda: api.submitted)
        for large in ({"prompt": "~" * 30}, {"allowed_token_ids": list(range(30))}):
            refused = await complete(api, **large)
            assert refused.status_code == 429 and "max_num_queued_tokens" in refused.text
        assert (await complete(api, prompt="~" * 40, n=3)).status_code == 400
        api.is_paused = False
        await until(lambda: not api.gate.num_tokens)
        assert not endless.done()
        assert (await complete(api, prompt="~" * 30)).status_code == (await endless).status_code == 200

    run_with_api(scenario, scripted, max_num_queued_tokens=100)


def test_a_background_response_keeps_its_share_until_it_ends(scripted):
    async def scenario(api):
        api.is_paused = True
        assert (await api.call("POST", "/v1/responses", input="hi", background=True)).status_code == 200
        assert (await complete(api)).status_code == 429 and api.gate.num_tokens
        api.is_paused = False
        await until(lambda: not api.gate.num_sequences)
        assert not api.gate.num_tokens

    run_with_api(scenario, scripted, max_num_queued_reqs=1)


def test_large_bodies_turn_away_only_each_other(scripted, monkeypatch):
    monkeypatch.setattr(admission, "_MAX_BODY_BYTES", 3 * 2**20)
    large = {"prompt": ">" * 3 * 2**20, "truncate_prompt_tokens": 1}

    async def scenario(api):
        api.is_paused = True
        held = [complete(api, **large), complete(api)]
        await until(lambda: len(api.submitted) == 2)
        assert (await complete(api, **large)).status_code == 429
        api.is_paused = False
        assert [each.status_code for each in await asyncio.gather(*held)] == [200, 200]
        assert (await complete(api, **large)).status_code == 200 and not api.gate.body_bytes

    run_with_api(scenario, scripted)


def test_text_that_cannot_fit_is_refused_before_most_of_it_is_tokenised(monkeypatch):
    sizes, encode = [], PromptEncoder.encode
    monkeypatch.setattr(PromptEncoder, "encode", lambda *args: sizes.append(len(args[1])) or encode(*args))
    long = "word " * 120_000

    async def scenario(api):
        for path, body in [
            ("/v1/completions", {"prompt": long}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": long}]}),
            ("/v1/completions", {"prompt": ["word " * 6000] * 100 + [""]}),
            ("/v1/completions", {"prompt": ["word " * 6000] * 100 + ["word " * 9000]}),
        ]:
            sizes.clear()
            assert (await api.call("POST", path, **body)).status_code == 400 and 0 < sum(sizes) + len(sizes) < 100_000
        api.is_paused = True
        complete(api, prompt=" " * 200_000)
        await until(lambda: api.submitted)
        assert (await api.call("POST", "/tokenize", prompt=long)).json()["count"] > 120_000

    sizing = {"hf_overrides": {"num_hidden_layers": 1}, "max_model_len": 8192, "num_gpu_blocks_override": 512}
    run_with_api(scenario, "HuggingFaceTB/SmolLM2-135M-Instruct", load_format="dummy", **sizing)


def long_grammar(name):
    return {"structured_outputs": {"choice": [f"{name} {number}" for number in range(400)]}}


@pytest.fixture
def trials(monkeypatch):
    """Each waits for `may_end`."""

    class Trials(list):
        may_end = threading.Event()

    def try_apart(source, *_):
        found.append(source)
        return found.may_end.wait(60)

    monkeypatch.setattr(grammars, "_try_apart", try_apart)
    yield (found := Trials())
    found.may_end.set()


def test_many_clients_with_one_new_schema_start_one_compiler_and_block_nobody(scripted, trials):
    async def scenario(api):
        waiting = [complete(api, "a", **long_grammar("x")) for _ in range(40)]
        await until(lambda: api.gate.num_sequences == 40 and trials)
        # A body of this size is parsed on a thread.
        assert (await api.call("POST", "/tokenize", "a", prompt="one two three " * 700)).status_code == 200
        assert (await complete(api, "a", structured_outputs={"choice": ["yes"]})).status_code == 200
        waiting.pop(0).cancel()
        trials.may_end.set()
        assert {each.status_code for each in await asyncio.gather(*waiting)} == {200}
        assert (await complete(api, "a", **long_grammar("x"))).status_code == 200 and len(trials) == 1
        assert (await complete(api, "b", **long_grammar("x"))).status_code == 200 and len(trials) == 2

    run_with_api(scenario, scripted, api_key=["a", "b"], **LONG_CONTEXT)


def test_compiles_are_bounded_and_leave_the_queue_with_their_clients(scripted, trials):
    async def scenario(api):
        waiting = [complete(api, **long_grammar(number)) for number in range(12)]
        await until(lambda: api.gate.num_tokens > 12 * 800 and trials)
        await asyncio.sleep(0.2)
        assert len(trials) <= 4
        for each in waiting:
            each.cancel()
        await until(lambda: not api.gate.num_sequences)
        trials.may_end.set()
        assert (await complete(api, **long_grammar("last"))).status_code == 200 and len(trials) <= 5

    run_with_api(scenario, scripted)


def test_a_compile_that_gets_no_cpu_is_no_fault_of_the_request(scripted, monkeypatch):
    def starve(command, **_):
        raise subprocess.TimeoutExpired(command, 1)

    async def scenario(api):
        with monkeypatch.context() as patched:
            patched.setattr(grammars.subprocess, "run", starve)
            assert (await complete(api, **long_grammar("x"))).status_code == 503
        assert (await complete(api, **long_grammar("x"))).status_code == 200
        refused = await complete(api, structured_outputs={"regex": "("})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "structured_outputs")

    run_with_api(scenario, scripted)
