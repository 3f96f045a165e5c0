"""`outrider check`, and the options that came with it."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outrider import StartupError
from outrider.deploy.cli import run
from outrider.deploy.cli.commands import COMMANDS
from outrider.deploy.cli.flags import parse_flags
from outrider.deploy.cli.help import EXAMPLES, GROUP_OF
from outrider.deploy.cli.launch import checked_launch
from outrider.engine.config.options import Options, parse_options
from outrider.engine.config.validation.problems import problems_in
from outrider.engine.config.validation.suggestions import closest_name
from outrider.engine.startup.memory_estimate import Hardware, MemoryEstimate
from outrider.engine.startup.resolve import resolve
from outrider.kernels.linear.weight_only.many_rows import MAX_DEQUANTIZED_BYTES
from tests.support.engines import make_llm

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"
LLAMA, GIB = SHAPES / "llama-3.1-8b", 2**30
BAD = "-tp 3 --kv-cache-dtype int8 --max-model-len 1M --tool-call-parser x --max-num-seq 3 --enable-lora -ep --port -1"
CAUSES = ["max_num_seqs?", "LoRA", "kv_cache_dtype", "tool_call_parser", "port", "positions", "no experts", "divide"]


@pytest.fixture
def check(capsys):
    def call(model, flags=""):
        code = run(["check", str(model), "--json", *shlex.split(flags)])
        plan = json.loads(capsys.readouterr().out)
        assert code == bool(plan["problems"])
        return plan

    return call


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "llama-3.2-1b", "qwen3-30b-a3b"])
def test_the_weights_are_those_of_transformers(check, shape):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / shape))
    for tp in (1, 4):
        plan = check(SHAPES / shape, f"--gpu-memory-gib 80 -tp {tp}")
        assert plan["weights_gib_per_rank"] == pytest.approx(2 * model.num_parameters() / tp / GIB, rel=0.005)


def test_the_cache_takes_what_is_left(check):
    small, large = (check(LLAMA, f"--gpu-memory-gib {size}") for size in (80, 140))
    token_bytes = 32 * 2 * 8 * 128 * 2
    assert small["kv_bytes_per_token_per_rank"] == token_bytes
    assert large["kv_cache_tokens"] - small["kv_cache_tokens"] == pytest.approx(0.9 * 60 * GIB / token_bytes, abs=16)
    assert check(LLAMA, "--gpu-memory-gib 80 -dp 2")["kv_cache_tokens"] == 2 * small["kv_cache_tokens"]
    assert check(LLAMA, "--gpu-memory-gib 80 --kv-cache-memory-bytes 20G")["kv_cache_tokens"] == 20 * GIB // token_bytes


def test_an_automatic_length_is_the_longest_that_fits(check, tiny):
    assert check(LLAMA, "--gpu-memory-gib 80 --max-model-len auto")["max_model_len"] == 131072
    longest = check(LLAMA, "--gpu-memory-gib 24 --max-model-len auto")["max_model_len"]
    assert check(LLAMA, f"--gpu-memory-gib 24 --max-model-len {longest}")["ok"]
    assert "'auto'" in check(LLAMA, f"--gpu-memory-gib 24 --max-model-len {2 * longest}")["problems"][0]
    llm = make_llm(tiny, max_model_len="auto", num_gpu_blocks_override=3, block_size=16)
    with pytest.raises(ValueError, match="maximum context length is 48 tokens"):
        llm.generate([1] * 48)


def test_recurrent_states_make_room_for_the_longest_request(check):
    model = SHAPES / "qwen3-next-cut"
    roomy = check(model, "--gpu-memory-gib 140")
    longest_gib = roomy["max_model_len"] * roomy["kv_bytes_per_token_per_rank"] / GIB
    parts = ("weights", "activations", "reserved")
    size = (sum(roomy[f"{part}_gib_per_rank"] for part in parts) + longest_gib) / 0.9
    tight = f"--gpu-memory-gib {size + 0.8 * roomy['recurrent_state_gib_per_rank']}"
    lowered = check(model, tight)
    assert lowered["ok"] and lowered["max_num_seqs"] < roomy["max_num_seqs"] == 256
    assert "lower max_num_seqs" in check(model, f"{tight} --max-num-seqs 256")["problems"][0]


@pytest.mark.parametrize("size", [8, 17])
def test_a_card_that_the_weights_fill_is_named(check, size):
    [problem] = check(LLAMA, f"--gpu-memory-gib {size}")["problems"]
    assert "the weights" in problem and "more ranks" in problem


def test_every_problem_is_named_at_once(check):
    with pytest.raises(StartupError) as raised:
        checked_launch(["serve", str(LLAMA), *BAD.split()])
    for problems in (check(LLAMA, f"--gpu-memory-gib 80 {BAD}")["problems"], problems_in(raised.value)):
        assert len(problems) == len(CAUSES)
        assert all(any(cause in each for each in problems) for cause in CAUSES)


def test_it_needs_only_a_config_and_no_ray(tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    code = "import sys; sys.modules['ray'] = None; from outrider.deploy.cli import main; main()"
    flags = ["--gpu-memory-gib", "80", "--spec-model", SHAPES / "llama-3.1-8b-eagle3", "--spec-tokens", "3"]
    done = subprocess.run([sys.executable, "-c", code, "check", tmp_path, *flags], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "eagle3, up to 3 drafts" in done.stdout and "KV capacity" in done.stdout


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ("no-enable-prefix-caching: true", "", False),
        ("no_enable_prefix_caching: 'True'", "", False),
        ("no-enable-prefix-caching: false", "", True),
        ("no-enable-prefix-caching: true", "--enable-prefix-caching", True),
    ],
)
def test_a_config_file_may_negate_a_switch(check, tmp_path, text, flags, wanted):
    (path := tmp_path / "vllm.yaml").write_text(text)
    assert check(LLAMA, f"--gpu-memory-gib 80 --config {path} {flags}")["prefix_caching"] is wanted


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("max_model_length", "max_model_len"),
        ("no_enable_prefix_cachin", "no_enable_prefix_caching"),
        ("disable_prefix_caching", "no_enable_prefix_caching"),
        ("enable_log_stats", "no_disable_log_stats"),
        ("enable_metrics", None),
        ("mem_fraction_static", None),
    ],
)
def test_a_suggestion_is_close_and_never_inverts(given, meant):
    assert closest_name(given, Options.model_fields) == meant


def test_a_cache_dtype_sets_the_models(check):
    assert check(LLAMA, "--gpu-memory-gib 80 --kv-cache-dtype float16")["dtype"] == "float16"
    assert "must equal dtype" in check(LLAMA, "--kv-cache-dtype bfloat16 --dtype half")["problems"][0]


def test_a_file_for_ray_serve_llm_is_told_the_way():
    with pytest.raises(StartupError, match="model_source as model"):
        parse_options({"llm_configs": [{"model_loading_config": {"model_id": "m"}}]})


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_each_flag_and_examples_that_parse(command, capsys):
    assert run([command, "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in shown or name.upper() in shown for name in COMMANDS[command].fields)
    assert GROUP_OF.keys() == Options.model_fields.keys() - {"model"}
    for line in EXAMPLES[command].replace("\\\n", "").strip().splitlines():
        given = parse_flags(shlex.split(line)[1:])
        if COMMANDS[command].is_a_launch:
            parse_options({name: given[name] for name in given.keys() - {"host", "port", "json", "gpu_memory_gib"}})


def test_version(capsys):
    assert run(["--version"]) == 0
    assert f'version = "{capsys.readouterr().out.strip()}"' in (SHAPES.parents[1] / "pyproject.toml").read_text()


def test_a_saved_states_staging_buffer_counts_only_if_states_are_saved(check):
    def state_gib(flags):
        return check(SHAPES / "qwen3-next-cut", f"--gpu-memory-gib 140 {flags}")["recurrent_state_gib_per_rank"]

    one, two = (state_gib(f"--max-num-seqs {count} --no-enable-prefix-caching") for count in (1, 2))
    assert two == pytest.approx(2 * one, abs=0.002)
    assert state_gib("--max-num-seqs 1") == pytest.approx(two, rel=0.15)


def test_fp8_weights_need_room_for_a_dequantized_copy_only_without_fp8_gemms(tiny):
    options = {"model": tiny, "quantization": "fp8", "dtype": "bfloat16", "max_num_batched_tokens": 4096}
    config, hopper = replace(resolve(parse_options(options)), device="cuda"), Hardware.hopper(2**36)
    with_gemms, without = (MemoryEstimate(config, each).rank for each in (hopper, hopper._replace(has_fp8_gemm=False)))
    assert without.working_bytes - with_gemms.working_bytes == MAX_DEQUANTIZED_BYTES
