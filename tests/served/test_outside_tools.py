"""Other projects' clients, as they are published. `make tools` installs them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.checkpoints import COUNTING, save_scripted
from tests.support.servers import OUTRIDER, ROOT, free_port, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
TOOLS = Path(sys.prefix) / "tools" / "bin"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("model"), [">" + COUNTING + " 7"])


@contextmanager
def serving(model, folder, *more_flags):
    port = free_port()
    flags = f"{model} --port {port} -sc.model {model} -sc.num_speculative_tokens 3 --num-gpu-blocks-override 4096"
    flags += " -sc.enable_adaptive_verification false --enable-auto-tool-choice --tool-call-parser hermes"
    with running([*OUTRIDER, "serve", *flags.split(), *more_flags], port, folder) as started:
        started.url = f"http://127.0.0.1:{port}"
        yield started
    assert "Traceback" not in started.log.read_text()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("server")) as started:
        yield started


def run(folder, program, *arguments):
    settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "NO_PROXY": "127.0.0.1", "PYTHONPATH": ""}
    settings["SCHEMATHESIS_HOOKS"] = str(ROOT / "tests/support/fuzz_hooks.py")
    command = [TOOLS / program, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_lm_eval_generates_and_scores(server, model, tmp_path):
    rows = [{"text": "a>one", "choices": [" six", " two"], "right": right} for right in (1, 1, 1, 0)]
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text", "target_delimiter": ""}
    common["dataset_kwargs"] = {"data_files": {"test": str(write_lines(tmp_path / "rows.jsonl", rows))}}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "right"},
        "go_on": {"output_type": "generate_until", "doc_to_target": "{{choices[right]}}"},
    }
    tasks["go_on"]["generation_kwargs"] = {"until": [" three"], "max_gen_toks": 8}
    for name, task in tasks.items():
        metrics = [{"metric": "acc" if name == "choose" else "exact_match"}]
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "metric_list": metrics, **common, **task}))
    client = f"model={model},base_url={server.url}/v1/completions,max_length=512"
    flags = f"--model local-completions --model_args {client} --tasks choose,go_on --include_path . --output_path out"
    run(tmp_path, "lm_eval", *flags.split())
    [path] = tmp_path.glob("out/**/results*.json")
    results = json.loads(path.read_text())["results"]
    assert results["choose"]["acc,none"] == results["go_on"]["exact_match,none"] == 0.75


def test_the_quality_script_pairs_its_runs(server, tmp_path):
    rows = [{"question": f"What is {number}?", "answer": f"It is.\n#### {number}"} for number in range(4, 8)]
    questions = write_lines(tmp_path / "questions.jsonl", rows)
    printed = run(tmp_path, "python", ROOT / "benchmarks/quality.py", server.url, "--questions", questions)
    lines = [json.loads(line) for line in printed.splitlines()]
    assert len(lines) == 4
    for line in lines:
        assert (line["accuracy"], line["invalid"], line["differing"]) == ([0.25, 0.25], [0, 0], 0)
        assert line["acceptance_length"] > 3


def test_guidellm_measures_it(server, model, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "Count", "output_tokens_count": 8}] * 6)
    flags = f"run --backend kind=openai_http,target={server.url} --tokenizer kind=hf_auto,model={model}"
    flags += f" --data kind=json_file,path={prompts} --profile kind=concurrent,streams=2 --disable-progress"
    run(tmp_path, "guidellm", *flags.split(), "--output", "kind=json,path=out.json")
    metrics = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (6, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8


def test_schemathesis_meets_no_500(tiny, tmp_path):
    with serving(tiny, tmp_path, "--override-generation-config.max_new_tokens=6") as server:
        flags = f"run {server.url}/openapi.json --checks not_a_server_error --seed 1 --max-examples 100"
        flags += " --phases fuzzing --request-timeout 60 --suppress-health-check all"
        print(run(tmp_path, "schemathesis", *flags.split()))
        # Many bodies got as far as the engine.
        assert server.log.read_text().count("Request ended") > 50
