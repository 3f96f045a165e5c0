"""`LLM` and `outrider capture` on several ranks, with a Ray of their own."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from outrider import GenerationError, SamplingParams, StartupError
from outrider.actors.placement import SHARE_GPU_VARIABLE
from outrider.engine.offline import calls
from tests.support.captures import assert_captured, capturing, read_records
from tests.support.checkpoints import save_random
from tests.support.engines import assert_same_logprobs, generate_counted, make_llm, mixed_batch, tiny_options, tokens_of
from tests.support.launches import session_of
from tests.support.own_ray import own_ray
from tests.support.servers import OUTRIDER, still_running, titles_of, wait_until
from tests.support.threaded import layout

pytestmark = pytest.mark.timeout(600)

SCRIPT = """
import json, sys
from outrider import LLM, SamplingParams

llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
[result] = llm.generate("one two", SamplingParams(seed=3, max_tokens=12, ignore_eos=True))
print(json.dumps([result.outputs[0].token_ids, "ray" in sys.modules]), flush=True)
input()
"""


@pytest.fixture(autouse=True)
def one_gpu_will_do(monkeypatch):
    monkeypatch.setenv(SHARE_GPU_VARIABLE, "1")


def options_for(*args, **options):
    return tiny_options(*args, num_gpu_blocks_override=256, **options)


def several(model, *args, **options):
    return make_llm(model, *args, num_gpu_blocks_override=256, **options)


def family_of(llm):
    return session_of(llm._engine._driver._process)


def titled(processes, part):
    [process] = [each for each, title in titles_of(processes) if part in title]
    return process


def listening_addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections():
                if each.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(each.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address


@contextmanager
def script(model, folder, **sizes):
    """It has no guard for `__main__`. Yields once it has printed its tokens."""
    (path := folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, path, model, json.dumps(options_for(**sizes))]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.stdin.close()


def test_a_plain_script_on_two_ranks(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = make_llm(tiny).generate("one two", SamplingParams(seed=3, max_tokens=12, ignore_eos=True))
    with script(tiny, tmp_path, tensor_parallel_size=2) as (process, (tokens, has_imported_ray)):
        assert [tokens] == tokens_of(expected) and not has_imported_ray
        family = process.children(recursive=True)
        # The tests' own loopback settings name another home.
        [gcs] = [each for each in family if each.name() == "gcs_server"]
        assert gcs.environ()["HOME"] == str(tmp_path / "outrider" / "ray-home") and titled(family, "Rank1")
        addresses = set(listening_addresses(family))
        assert addresses and all(each.is_loopback for each in addresses)
        assert process.communicate("\n", 60)[0] == "" and process.returncode == 0
    assert still_running(family) == []


@pytest.mark.slow
def test_a_killed_script_leaves_nothing(tiny, tmp_path):
    with script(tiny, tmp_path, data_parallel_size=2) as (process, _):
        family = process.children(recursive=True)
        titled(family, "Rank1").suspend()
        process.kill()
    wait_until(lambda: not still_running(family), 2 * calls.STOP_TIMEOUT_S, "its processes to end")


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [layout(tp=2), layout(dp=2, ep=True)], ids=["tp2", "dp2-ep"])
def test_tokens_and_states_equal_one_ranks(trained, sizes, tmp_path):
    # More than are open at a time.
    prompts, params = mixed_batch(20, 12)
    params[3].logprobs = 2
    expected, alone = generate_counted(make_llm(trained[0], "mtp", max_num_seqs=4), prompts, params)
    llm = several(trained[0], "mtp", max_num_seqs=4, **sizes, **capturing(tmp_path))
    results, risen = generate_counted(llm, prompts, params)
    assert [each.outputs[0].text for each in results] == [each.outputs[0].text for each in expected]
    assert (tokens_of(results), risen["accepted_tokens"]) == (tokens_of(expected), alone["accepted_tokens"])
    assert_same_logprobs(results[3].outputs[0], expected[3].outputs[0])
    assert_captured(tmp_path, trained[0], prompts, tokens_of(results))
    assert any(each.name == "vllm:generation_tokens" for each in llm.get_metrics())
    family = family_of(llm)
    del llm
    assert family and still_running(family) == []


@pytest.mark.slow
def test_ctrl_c_a_lost_rank_and_a_lost_ray(tiny, tmp_path, caplog):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    llm = several(tiny, **layout(tp=2), watchdog_config={"dump_dir": str(tmp_path)})
    batch, family = mixed_batch(6, 60), family_of(llm)
    expected = tokens_of(make_llm(tiny).generate(*batch))
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(batch[0] * 500, batch[1] * 500)
    assert tokens_of(llm.generate(*batch)) == expected
    threading.Timer(0.1, titled(family, "Rank1").kill).start()
    assert tokens_of(llm.generate(*batch)) == expected
    assert "rank 1" in caplog.text
    family = family_of(llm)
    [raylet] = [each for each in family if each.name() == "raylet"]
    raylet.kill()
    with pytest.raises(GenerationError, match="the engine is lost"):
        llm.generate(batch[0] * 500, batch[1] * 500)
    assert still_running(family) == []


@pytest.mark.slow
def test_a_failed_start_names_its_cause_and_leaves_nothing(tmp_path):
    model, before = save_random(tmp_path), psutil.Process().children(recursive=True)
    with pytest.raises(StartupError, match="lacks the weight"):
        several(model, **layout(tp=2), hf_overrides={"num_hidden_layers": 3})
    assert set(still_running(psutil.Process().children(recursive=True))) <= set(before)


@pytest.mark.slow
def test_it_joins_the_callers_ray_and_leaves_it_clean(tiny, tmp_path):
    batch = mixed_batch(4, 8)
    with own_ray(tmp_path, num_cpus=2) as cluster:
        llm = several(tiny, **layout(dp=2))
        assert len(family_of(llm)) == 1
        assert tokens_of(llm.generate(*batch)) == tokens_of(make_llm(tiny).generate(*batch))
        del llm
        cluster.assert_nothing_is_left()


@pytest.mark.slow
def test_capture_saves_one_ranks_records(trained, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"prompt {number}" for number in range(14)))
    flags = "--dtype float32 --max-tokens 6 --max-num-seqs 2 --num-gpu-blocks-override 64 --max-model-len 128"
    flags += " --save-hidden-states-config.eagle3_layers_to_capture [0]"
    records = []
    for name, sizes in [("one", ""), ("four", "-tp 2 -dp 2 --enable-expert-parallel")]:
        words = [*flags.split(), *sizes.split(), "--output-directory", tmp_path / name]
        subprocess.run([*OUTRIDER, "capture", trained[0], prompts, *words], check=True, timeout=500)
        records.append(sorted(read_records(tmp_path / name), key=lambda record: record[0]))
    assert len(records[0]) == 14
    for ours, theirs in zip(*records, strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours[2], theirs[2], atol=2e-4, rtol=2e-4)
