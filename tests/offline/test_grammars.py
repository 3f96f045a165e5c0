"""Structured output, with drafts that the grammar forbids."""

import json
import re
import threading

import jsonschema
import pytest
from llguidance import LLParserLimits

from outrider.engine import RequestError, SamplingParams
from outrider.engine.verification import compiler
from tests.support.block_heads import save_plain_dspark
from tests.support.checkpoints import COUNTING, EOS, encode
from tests.support.engines import generate_counted, make_llm, tokens_of
from tests.support.heads import TAPS, save_random_eagle3

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"enum": ["é", 2]}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
# A random model would ramble within the grammar.
TERSE = {token: bias for text, bias in (('"}]:', 7), (" \n\t\r", -100)) for each in text for token in encode(each)}


def conforms(kind, text):
    if kind == "json":
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    if kind == "json_object":
        return isinstance(json.loads(text), dict)
    return bool(re.fullmatch(r"a\d{3}|🙂b", text))


@pytest.fixture(scope="module")
def engines(tiny, always_wrong, tmp_path_factory):
    head = save_random_eagle3(tmp_path_factory.mktemp("head"), **{TAPS: [0, 1]})
    block = save_plain_dspark(tmp_path_factory.mktemp("block"))
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    drafted = [make_llm(tiny, draft, 4) for draft in (tiny, always_wrong, "ngram", head, block)]
    return [make_llm(tiny), *drafted, make_llm(tiny, always_wrong, draft_options=synthetic)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", SCHEMA),
        ("json", json.dumps(SCHEMA)),
        ("json_object", True),
        ("regex", r"a\d{3}|🙂b"),
        ("choice", ["a123", "🙂b"]),
        ("choice", [f"a{index % 1000:03}" for index in range(3000)]),
        ("grammar", 'root ::= "a" digit digit digit | "🙂b"\ndigit ::= [0-9]'),
        ("grammar", 'start: "a" /[0-9]{3}/ | "🙂b"'),
    ],
)
def test_the_output_conforms_and_is_the_same_with_any_drafter(engines, caplog, capfd, kind, value):
    params = SamplingParams(structured_outputs={kind: value}, seed=1, n=3, max_tokens=120, logit_bias=TERSE)
    plain, *drafted = (llm.generate([9], params, use_tqdm=False)[0].outputs for llm in engines)
    assert all(output.finish_reason == "stop" and conforms(kind, output.text) for output in plain)
    assert all(outputs == plain for outputs in drafted)
    # A drafter that sees no grammar may well be wrong throughout.
    assert all("Acceptance has collapsed" in message for message in caplog.messages) and not capfd.readouterr().err


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize("kind", ["model", "mtp", "eagle3", "dspark"])
def test_a_draft_that_goes_on_after_the_end_token(scripted_with, kind, ignore_eos):
    params = SamplingParams(
        temperature=0, structured_outputs={"choice": ["yes", "no"]}, ignore_eos=ignore_eos, max_tokens=7
    )
    [result], counts = generate_counted(make_llm(*scripted_with(kind, (">yes<eos>junk",)), 8), ">", params)
    [output] = result.outputs
    assert (output.text, output.finish_reason) == ("yes", "length" if ignore_eos else "stop")
    assert output.token_ids == encode("yes") + [EOS] * (4 if ignore_eos else 1)
    assert counts["accepted_tokens"] >= 2


@pytest.mark.parametrize("kind", ["model", "mtp", "eagle3", "trained dspark"])
def test_drafts_that_the_grammar_allows_are_accepted(scripted_with, kind):
    params = SamplingParams(temperature=0, structured_outputs={"regex": "[a-z ]+"})
    [result], counts = generate_counted(make_llm(*scripted_with(kind), 4), ">", params)
    assert result.outputs[0].text == COUNTING
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


def test_a_slow_compile_delays_only_its_own_request(scripted, monkeypatch):
    others_are_done = threading.Event()

    def compile_slowly(tokenizer, source, compile_matcher=compiler.compile_matcher):
        assert "slow" not in source or others_are_done.wait(60)
        return compile_matcher(tokenizer, source)

    monkeypatch.setattr(compiler, "compile_matcher", compile_slowly)
    llm, finished = make_llm(scripted, scripted), []
    grammars = [{"choice": ["slow"]}, {"choice": ["slow too"]}, {"choice": ["quick"]}, None]
    requests = [llm._factory.make(encode(">"), SamplingParams(structured_outputs=each), 16)[0] for each in grammars]
    for request in requests:
        llm._engine.submit(request)
    while llm._engine.is_busy:
        finished += [output.request_id for output in llm._engine.advance() if output.finish_reason]
        if len(finished) == 2 and not others_are_done.is_set():
            llm._engine.abort(requests[1].request_id)
            others_are_done.set()
    assert finished[2:] == [requests[0].request_id]


def test_open_requests_of_one_salt_share_a_compile(scripted, monkeypatch):
    compiled, compile_matcher = [], compiler.compile_matcher
    monkeypatch.setattr(compiler, "compile_matcher", lambda *args: compiled.append(1) or compile_matcher(*args))
    llm, asked = make_llm(scripted), {"structured_outputs": {"regex": "[a-z]{3}[0-9]{3}"}}
    params = [SamplingParams(**asked, n=8, seed=1, cache_salt=salt) for salt in "aab"]
    texts = [each.text for result in llm.generate([">"] * 3, params) for each in result.outputs]
    assert all(re.fullmatch("[a-z]{3}[0-9]{3}", text) for text in texts) and len(set(texts)) > 1
    assert len(compiled) == 2
    llm.generate(">", params[0])
    assert len(compiled) == 3, "nothing is kept once they have ended"


def test_a_grammar_that_hits_a_limit_fails_its_request_alone(engines, monkeypatch):
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_lexer_states=20, verbose_errors=False))
    params = [SamplingParams(structured_outputs={"regex": "[a-z]{100}"}, max_tokens=110), SamplingParams(seed=1)]
    results = engines[1].generate([[9]] * 2, params)
    assert results[0].outputs[0].finish_reason == "error"
    assert "too complex" in results[0].outputs[0].stop_reason
    assert tokens_of(results)[1:] == tokens_of(engines[0].generate([9], params[1]))


def test_a_choice_is_taken_literally(engines):
    text = 'a|"\\\n\x7f/.*'
    assert engines[0].generate([9], SamplingParams(structured_outputs={"choice": [text]}))[0].outputs[0].text == text


@pytest.mark.parametrize(
    "asked",
    [
        {"grammar": "start: r0\n" + "".join(f'r{i}: r{i + 1} "a"\n' for i in range(20_000)) + 'r20000: "b"'},
        {
            "json": {
                "$defs": {f"{i}": {"$ref": f"#/$defs/{(i + 1) % 20_000}"} for i in range(20_000)},
                "$ref": "#/$defs/0",
            }
        },
        pytest.param({"regex": "a?" * 40_000}, marks=pytest.mark.slow),
        {"grammar": "start: <eos> r0\n" + "".join(f'r{i}: r{i + 1} "a"\n' for i in range(20_000)) + 'r20000: "b"'},
        {"regex": "a" * 2**20},
    ],
    ids=["chained rules", "chained references", "quadratic memory", "after a special token", "too long"],
)
def test_a_grammar_that_would_end_the_process_is_refused(engines, asked):
    with pytest.raises(RequestError, match=r"structured_outputs is invalid: it (is too deep|has more than)"):
        engines[0].generate([9], SamplingParams(structured_outputs=asked))


def test_a_schema_may_be_nested_120_levels(engines):
    def nested(depth):
        schema = '{"type": "array", "items": ' * depth + "{}" + "}" * depth
        return SamplingParams(structured_outputs={"json": schema}, max_tokens=1)

    assert engines[0].generate([9], nested(120))[0].outputs[0].text.startswith("[")
    with pytest.raises(RequestError, match="nested beyond about 125 levels"):
        engines[0].generate([9], nested(130))
