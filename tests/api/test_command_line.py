"""vLLM's launch scripts."""

import shlex

import pytest

from outrider.deploy.cli.flags import parse_flags
from outrider.deploy.cli.launch import checked_launch
from outrider.engine import StartupError
from outrider.engine.config.options import parse_options


def options_of(line):
    given = parse_flags(["serve", *shlex.split(line)])
    del given["host"], given["port"]
    return parse_options(given)


@pytest.mark.parametrize(
    "line",
    [
        "m -tp 2 -ep --max-model-len 32K -sc.method ngram -sc.num_speculative_tokens=2",
        "--model m -tp=2 --enable_expert_parallel --max-model-len 32.768k --spec-method ngram --spec-tokens 2",
        """m --model=m -tp2 -ep --max_model_len=32768 -sc '{"method": "ngram", "num_speculative_tokens": 2}' -pp 1""",
    ],
)
def test_spellings(line):
    drafter = {"method": "ngram", "num_speculative_tokens": 2}
    expected = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "max_model_len": 32768}
    assert options_of(line) == parse_options({"model": "m", "speculative_config": drafter, **expected})


def test_flags_that_tune_vllm_get_one_warning(caplog):
    line = "--enable-chunked-prefill m -O3 --cudagraph-capture-sizes 1 2 4 -cc.mode 3 --swap-space 4 --seed 1"
    assert options_of(f"{line} --kv-cache-dtype auto --no-enable-lora") == options_of("m --seed 1")
    [warning] = caplog.messages
    assert warning.endswith(
        "compilation_config, cudagraph_capture_sizes, enable_chunked_prefill, optimization_level, swap_space."
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --kv-cache-dtype fp8_e5m2", "kv_cache_dtype: 'fp8_e5m2' is not supported"),
        ("m -q gguf", "quantization: 'gguf' is not supported"),
        ("m --enable-lora", "enable_lora: not supported"),
        ("m --tool-call-parsers hermes", "Did you mean tool_call_parser"),
        ("m --tool-call-parser other", "Use one of .*hermes"),
        ("m --enable-auto-tool-choice", "needs a tool_call_parser"),
        ("m --fingerprint-mode custom", "fingerprint_value"),
        ("m --api-key ''", "api_key: is empty"),
        ("m --model other", "differ"),
        ("--port 1", "MODEL is required"),
        ("m --spec-tokens 2 -sc.method ngram", "cannot be combined"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(StartupError, match=message):
        options_of(line)


def test_a_key_is_not_shown():
    options = options_of("m --api-key first-secret second-secret")
    assert len(options.api_key) == 2 and "-secret" not in f"{options} {options!r} {options.model_dump()}"


CONFIG = "model: m\nport: '9000'\nmax-model-len: 64\nseed:\nspeculative_config: '{\"method\": \"suffix\"}'\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_gives_way_to_flags(tmp_path, encoding, newline):
    (path := tmp_path / "vllm.yaml").write_text(CONFIG, encoding, newline=newline)
    assert checked_launch(["serve", "--config", str(path)])["port"] == 9000
    given = options_of(f"--config {path} --max-model-len 32 -sc.num_speculative_tokens 3")
    assert given == options_of("m --max-model-len 32 --spec-method suffix --spec-tokens 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- m", "mapping"),
        ("a: 1\napi-key: [secret", "at line 2"),
        ("port: x", "port"),
        ("applications: []", "serve run"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "vllm.yaml").write_text(text)
    with pytest.raises(StartupError, match=message) as raised:
        checked_launch(["serve", "m", "--config", str(path)])
    assert "secret" not in str(raised.value)
