import json
import sys
from itertools import pairwise

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.versus_vllm import comparison, turns
from benchmarks.versus_vllm.__main__ import parse_arguments
from benchmarks.versus_vllm.cells import CELLS, Load, Questions, RandomTokens
from benchmarks.versus_vllm.launches import Launch, checkpoint_folder, prepare
from benchmarks.versus_vllm.plot import save_plot
from benchmarks.versus_vllm.report import markdown, read_results, spread
from benchmarks.versus_vllm.rows import ROWS
from benchmarks.versus_vllm.servers import Server, ServerFailed
from outrider.deploy.cli.bench.clients import Endpoint, Reply, RequestFailed
from outrider.deploy.cli.launch import checked_launch
from outrider.deploy.runtime.reaper import is_alive
from outrider.engine import SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from tests.support.engines import make_llm

# Gives the asked number of tokens, except to a prompt of the length in its first argument.
FAKE_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, text=""):
        self.send_response(404 if self.path == "/live" else 200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count = body["max_tokens"] + (len(body["prompt"]) == int(sys.argv[1]))
        self.do_GET(f"data: {json.dumps({'choices': [{'token_ids': [1] * count, 'finish_reason': 'length'}]})}\\n")

ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1].removeprefix("--port="))), Handler).serve_forever()
"""


def arguments(folder, *more):
    return parse_arguments([*more, "--size=tiny", f"--folder={folder}", f"--output={folder / 'results.jsonl'}"])


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "deepseek", "qwen3-next"])
def test_transformers_loads_each_checkpoint_and_gets_varied_tokens(name, tmp_path):
    args = arguments(tmp_path, name)
    [body] = prepare(ROWS[name], args).workload.load("8k").bodies[:1]
    folder = checkpoint_folder(ROWS[name].shape, args)
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.tensor([body["prompt"][:64]])).logits[0]
    assert 0.8 < logits.std() < 1.2 and len(logits.argmax(-1).unique()) > 48
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer) == model.config.vocab_size and tokenizer.decode([300, 2047]) == " w300 w2047"


@pytest.mark.parametrize("name", ["int4", "gpt-oss"])
def test_a_quantized_checkpoint_loads_and_gives_varied_tokens(name, tmp_path):
    args = arguments(tmp_path, name)
    [body] = prepare(ROWS[name], args).workload.load("8k").bodies[:1]
    llm = make_llm(str(checkpoint_folder(ROWS[name].shape, args)), enforce_eager=True)
    [result] = llm.generate([body["prompt"][:64]], SamplingParams(max_tokens=1, prompt_logprobs=1))
    best = [min(table, key=lambda token: table[token].rank) for table in result.prompt_logprobs[1:]]
    assert len(set(best)) > 48


def test_the_servers_get_equal_options_and_a_fixed_depth(tmp_path):
    commands = prepare(ROWS["eagle3"], arguments(tmp_path, "eagle3")).commands
    ours, theirs = (checked_launch(each[each.index("serve") :]) for each in commands.values())
    config = resolve(parse_options({name: value for name, value in ours.items() if name not in ("host", "port")}))
    assert config.head and not config.adapts_depth and config.num_speculative_tokens == 4
    del ours["speculative_config"]["enable_adaptive_verification"], theirs["gpu_memory_utilization"]
    assert ours == theirs


@pytest.mark.parametrize("cell", CELLS)
def test_rounds_have_equal_lengths_and_no_common_block(cell):
    workload = RandomTokens(128256)
    rounds = [workload.load(cell).bodies for _ in range(2)]
    first, second = ([(len(body["prompt"]), body["max_tokens"]) for body in bodies] for bodies in rounds)
    assert first == second
    first, second = ({tuple(body["prompt"][:16]) for body in bodies} for bodies in rounds)
    assert not first & second


def test_each_turn_of_the_agent_extends_the_last():
    prompts = [body["prompt"] for body in RandomTokens(128256).load("agent").bodies]
    assert len(prompts) == 20 and len(prompts[-1]) == 30_000
    assert all(
        len(later) > len(earlier) + 32 and later[: len(earlier)] == earlier for earlier, later in pairwise(prompts)
    )


def test_questions_come_from_the_whole_file_and_share_no_cache():
    workload = Questions([[number] for number in range(240)])
    bodies = workload.load("1").bodies + workload.load("1").bodies
    assert [body["prompt"] for body in bodies[:6]] == [[20], [60], [100], [140], [180], [220]]
    assert len({body["cache_salt"] for body in bodies}) == 12


def test_a_turns_figures():
    replies = [Reply([1, 2, 3], 0, 0.1, 1, [0.9]), Reply([1], 1, 1.3, 2)]
    risen = {"vllm:spec_decode_num_drafts_total": 10, "vllm:spec_decode_num_accepted_tokens_total": 20}
    expected = {"tokens_per_s": 2, "ttft_ms": 200, "ttft_p99_ms": 298, "itl_p99_ms": 900, "acceptance_length": 3}
    assert {name: turns.figures(replies, risen)[name] for name in expected} == pytest.approx(expected)


def test_a_short_answer_fails_the_turn(monkeypatch):
    monkeypatch.setattr(turns, "ask_all", lambda *_: [Reply([1], 0, 1, 1)])
    with pytest.raises(RequestFailed, match="1 tokens instead of 2"):
        turns.ask(Endpoint("unused"), Load([{"max_tokens": 2}], 1))


def test_a_late_server_is_stopped_with_its_children(tmp_path):
    code = "import subprocess; subprocess.run(['sleep', '60'], start_new_session=True)"
    before = set(psutil.Process().children(recursive=True))
    server = Server("late", [sys.executable, "-c", code], {}, tmp_path / "log")
    while len(family := set(psutil.Process().children(recursive=True)) - before) < 2:
        assert server.is_running
    with pytest.raises(ServerFailed, match=r"more than 0\.1 s"), server.deadline(0.1):
        server.wait_until_healthy()
    server.stop()
    assert not any(map(is_alive, family))


def test_failures_spare_the_other_rows_and_cells(tmp_path, monkeypatch, capsys):
    def fake(row, _):
        good, bad_at_8k = ([sys.executable, "-c", FAKE_SERVER, length] for length in ("0", "512"))
        theirs = [sys.executable, "-c", "raise SystemExit('no kernel image')"] if row.flags else bad_at_8k
        return Launch({"outrider": good, "vllm": theirs}, RandomTokens(2048, shrink=16))

    monkeypatch.setattr(comparison, "prepare", fake)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    args = arguments(tmp_path, "fp8,llama", "--cells", "8k", "1", "--repeats=2")
    run = comparison.Comparison(args)
    run.run()
    results = read_results([args.output])
    assert run.failures == len(results.failures) == 3 and "no kernel image" in capsys.readouterr().out
    assert {key: [list(each) for each in rounds] for key, rounds in results.rounds.items()} == {
        ("llama", "1"): [["vllm", "outrider"], ["outrider", "vllm"]]
    }


def write_results(path, device, times_ms, compiled=False):
    records = [{"kind": "run", "device": device, "size": "full", "torch": "2.11", "triton": "3.6"}]
    records += [{"kind": "server", "server": "vllm", "version": "0.26.0"}]
    for pair in times_ms:
        others = {"ttft_p99_ms": 1, "itl_p99_ms": None, "acceptance_length": None}
        both = {name: {"ttft_ms": time_ms, **others} for name, time_ms in zip(("outrider", "vllm"), pair, strict=True)}
        records.append({"kind": "cell", "row": "llama", "cell": "8k", "compiled": compiled, "turns": both})
    path.write_text("".join(json.dumps(record) + "\n" for record in records) + '{"kind": "ce')
    return path


def test_the_report_joins_files_and_leaves_out_spoilt_rounds(tmp_path):
    files = [
        write_results(tmp_path / "a", "H200", [(100, 120), (100, 90)]),
        write_results(tmp_path / "b", "H200", [(200, 220)]),
        write_results(tmp_path / "c", "H200", [(100, 5000)], compiled=True),
    ]
    results = read_results(files)
    text = markdown(results)
    assert "vLLM 0.26.0, H200" in text and "acceptance length" not in text
    assert "| Llama-3.1-8B | 1.10 (0.90 to 1.20) |" in text and "| Llama-3.1-8B | 100 / 120 |" in text
    save_plot({("llama", "8k"): spread("8k", results.rounds["llama", "8k"])}, results.setting, tmp_path / "plot.svg")
    assert "1.10" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(ValueError, match="one setting"):
        read_results([*files, write_results(tmp_path / "d", "H100", [])])
