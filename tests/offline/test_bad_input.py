"""Each refusal names the cause."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from outrider.deploy.cli.flags import parse_flags
from outrider.engine import LLM, RequestError, SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.role import MemoryFootprint
from outrider.engine.startup.kv_cache_size import size_kv_cache
from outrider.engine.startup.resolve import resolve
from tests.support.checkpoints import COUNTING, save_random
from tests.support.engines import RATIO_RULE, make_llm

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
RATIO_MTP = {**NGRAM, **RATIO_RULE, "method": "mtp"}
BY_BATCH = "num_speculative_tokens_per_batch_size"
SYNTHETIC = {**NGRAM, "rejection_sample_method": "synthetic"}
GIB = 2**30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "max_model_length: unknown name. Did you mean max_model_len"),
        (
            {"decode_context_parallel_size": 2},
            "decode_context_parallel_size: not supported yet. Remove it, or set it to 1",
        ),
        ({"watchdog_config": {"timeout": 5}}, "watchdog_config: it needs Ray actors"),
        ({"enable_expert_parallel": True}, "has no experts"),
        ({"quantization": "compressed-tensors"}, "is unquantised. Remove it, or set it to 'fp8'"),
        ({"api_key": "secret"}, "api_key: it needs a server"),
        ({"port": 80}, "http_options"),
        ({"dtype": "int4"}, "dtype: Input should be"),
        ({"max_num_seqs": 0}, "max_num_seqs: .*greater than 0"),
        ({"max_model_len": 129}, "max_model_len is 129, but .* has 128 positions"),
        ({"num_gpu_blocks_override": 7}, "needs 8 blocks"),
        ({"num_gpu_blocks_override": 10**10}, "too little memory: num_gpu_blocks_override"),
        ({"gpu_memory_utilization": 1e-9}, "too little memory: .* raise gpu_memory_utilization"),
        ({"load_format": "dummy", "hf_overrides": {"intermediate_size": 10**10}}, "too little memory: the weights"),
        (
            {"hf_overrides": {"architectures": ["GPT2LMHeadModel"]}},
            "GPT2LMHeadModel is not supported.*LlamaForCausalLM",
        ),
        ({"hf_overrides": {"hiden_size": 5}}, "hf_overrides sets 'hiden_size'"),
        ({"hf_overrides": {"num_hidden_layers": 1}}, "holds model.layers.1"),
        ({"hf_overrides": {"intermediate_size": 8}}, r"gate_proj.weight .* has shape \(80, 48\)"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "activation 'gelu'"),
        ({"hf_overrides": {"rope_scaling": {"rope_type": "spiral"}}}, "spiral"),
        ({"tokenizer": "/no/such/folder"}, "/no/such/folder is not a folder"),
        ({"chat_template": "missing.jinja"}, "neither a file nor a Jinja template"),
        ({"chat_template": "{% for %}"}, "chat_template is invalid at line 1"),
        ({"chat_template": "{{ messages | nope }}"}, "No filter named 'nope'"),
        ({"speculative_config": "{method"}, "speculative_config: not valid JSON"),
        (
            {"speculative_config": {"method": "ngram"}},
            "speculative_config.num_speculative_tokens: method 'ngram' needs it",
        ),
        ({"speculative_config": {**NGRAM, "method": "medusa"}}, "method: 'medusa' is not supported"),
        ({"speculative_config": {**NGRAM, "method": "eagle3"}}, "name a draft model or head"),
        ({"speculative_config": {**NGRAM, "method": "mtp", "revision": "x"}}, "revision: belongs to a drafter's"),
        ({"speculative_config": {**NGRAM, "method": "mtp", "prompt_lookup_max": 2}}, "or lookup is 'ngram'"),
        ({"speculative_config": {**NGRAM, "method": "draft_model"}}, "name a draft model"),
        ({"speculative_config": {**NGRAM, "revision": "x"}}, "revision: method 'ngram' has no use for it"),
        ({"speculative_config": {**NGRAM, "prompt_lookup_min": 4, "prompt_lookup_max": 2}}, "exceeds"),
        ({"speculative_config": {**NGRAM, "parallel_drafting": True}}, "not supported yet"),
        ({"speculative_config": {**NGRAM, "lookup": "suffix"}}, "lookup: method 'ngram' has no use"),
        ({"speculative_config": {**NGRAM, "suffix_decoding_max_tree_depth": 8}}, "unless method or lookup is 'suffix'"),
        ({"speculative_config": {**NGRAM, BY_BATCH: [[2, 8, 1]]}}, "first batch size is 1"),
        ({"speculative_config": {**NGRAM, BY_BATCH: [[1, 8, 1], [8, 9, 0]]}}, r"\[8, 9, 0\] overlaps"),
        ({"speculative_config": {**NGRAM, BY_BATCH: [[1, 8, 1], [12, 9, 0]]}}, "ends before it starts"),
        ({"speculative_config": {**NGRAM, BY_BATCH: [[1, 8]]}}, BY_BATCH),
        ({"speculative_config": {**RATIO_MTP, "lookup": "ngram"}}, "lookup: the ratio rule"),
        ({"speculative_config": RATIO_MTP, "batch_invariant": True}, "batch_invariant: under the ratio rule"),
        ({"speculative_config": {**NGRAM, "rejection_sample_method": "typical"}}, "'standard' or 'synthetic'"),
        ({"speculative_config": {**NGRAM, "draft_sample_method": "probabilistic"}}, "'ngram' draws nothing"),
        ({"speculative_config": {**NGRAM, "synthetic_acceptance_length": 2}}, "they need 'synthetic'"),
        ({"speculative_config": {**SYNTHETIC, "synthetic_acceptance_length": 4}}, "from 1 to 3"),
        ({"speculative_config": {**SYNTHETIC, "synthetic_acceptance_rates": [0.1, 0.9]}}, "never rise"),
    ],
)
def test_a_bad_option_stops_start_up(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        LLM(tiny, **options)


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_missing_weight_is_named(tiny, tmp_path, role):
    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    tensors = load_file(f"{tiny}/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, damaged / "model.safetensors")
    with pytest.raises(StartupError, match=r"damaged lacks the weight model\.layers\.1\.mlp\.up_proj\.weight"):
        make_llm(*([damaged] if role == "target" else [tiny, damaged]))


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", "cannot read the weights"), ("config.json", "cannot read"), ("tokenizer.json", "tokenizer")],
)
def test_a_truncated_file_is_named(tiny, tmp_path, name, message):
    path = shutil.copytree(tiny, tmp_path / "damaged") / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StartupError, match=message):
        LLM(path.parent)


def test_a_draft_with_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="vocabulary of 400 tokens, and the target one of 331"):
        make_llm(tiny, save_random(tmp_path, vocab_size=400))
    path = shutil.copytree(tiny, tmp_path / "swapped") / "tokenizer.json"
    stored = json.loads(path.read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(stored))
    with pytest.raises(StartupError, match="another vocabulary"):
        make_llm(tiny, path.parent)


def test_the_ratio_rule_needs_a_head(tiny):
    with pytest.raises(StartupError, match="needs a draft head, and 'draft_model' passes on only token ids"):
        make_llm(tiny, tiny, 3, RATIO_RULE)


def test_the_pool_takes_what_both_models_leave(tiny):
    config = replace(resolve(parse_options({"model": tiny, "gpu_memory_utilization": 0.5})), device="cuda")
    target, draft = (
        MemoryFootprint(20 * GIB, GIB // 2, 60 * GIB, 80 * GIB, ""),
        MemoryFootprint(4 * GIB, GIB // 2, 55 * GIB, 80 * GIB, ""),
    )
    assert size_kv_cache(config, [target, draft]) == 40 - 24 - 2
    assert size_kv_cache(config, [target, draft._replace(free_bytes=11 * GIB)]) == 11 - 2
    with pytest.raises(StartupError, match="Lower max_model_len to 48"):
        size_kv_cache(config, [target, draft._replace(free_bytes=5 * GIB)])


def test_a_bad_call_leaves_the_engine_usable(scripted):
    llm = make_llm(scripted)
    for prompt, message in [("", "empty"), ([331], "run from 0 to 330"), ([-1], "holds -1"), ([5] * 128, "no room")]:
        with pytest.raises(RequestError, match=message):
            llm.generate([">", prompt])
    for field, message in [({"priority": 1}, "scheduling_policy"), ({"prediction": {"content": "a"}}, "speculative_")]:
        with pytest.raises(RequestError, match=message):
            llm.generate(">", SamplingParams(**field))
    assert llm.generate(">", SamplingParams(temperature=0))[0].outputs[0].text == COUNTING


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len 64 --no-enable-prefix-caching "
        '--speculative-config {"method":"ngram","num_speculative_tokens":2}',
        "--max_model_len=64 --no_enable_prefix_caching -tp 1 --no-enable-expert-parallel "
        "--speculative_config.method ngram --speculative-config.num-speculative-tokens=2",
        '--speculative-config={"model":"ngram"} --speculative-config.num_speculative_tokens 2 --max-model-len 64 '
        "--no-enable-prefix-caching",
    ],
)
def test_flags_in_every_spelling_give_the_yaml_options(flags):
    given = parse_flags(["serve", "m", *flags.split()])
    assert (given.pop("host"), given.pop("port")) == ("127.0.0.1", 8000)
    expected = {"model": "m", "max_model_len": 64, "enable_prefix_caching": False, "speculative_config": NGRAM}
    assert parse_options(given) == parse_options(expected)


def test_options_survive_the_trip_from_the_command_line_to_serve():
    options = parse_options({"model": "m", "speculative_config": NGRAM, "served_model_name": "a/b", "dtype": "half"})
    assert parse_options(options.model_dump(exclude={"api_key"})) == options


def test_a_chat_template_from_a_file_replaces_the_models(scripted, tmp_path):
    (tmp_path / "template.jinja").write_text("\ufeff{{ messages[0].content }}{{ ending }}")
    llm = make_llm(scripted, chat_template=tmp_path / "template.jinja")
    [result] = llm.chat([{"role": "user", "content": "x"}], SamplingParams(temperature=0), {"ending": "#"})
    assert (len(result.prompt_token_ids), result.outputs[0].text) == (2, "a한🙂é")
