"""The directory under a quota, a full disk, writers that die, and a record larger than its writer's memory."""

import errno
import gc
import itertools
import os
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from outrider.engine import SamplingParams
from outrider.engine.capture import formats, spool
from outrider.engine.capture.store import Store
from outrider.engine.config.capture import CaptureOptions, describe_capture
from outrider.engine.requests.types import Capture
from tests.support.captures import assert_captured, capturing, read_records
from tests.support.engines import generate_counted, make_llm, random_prompt, read_metrics, tokens_of

PROMPT, PARAMS = random_prompt(40), SamplingParams(seed=0, max_tokens=4, ignore_eos=True)


def open_store(folder, width=4, **config):
    options = CaptureOptions(output_directory=folder, eagle3_layers_to_capture=[0], **config)
    store = Store(describe_capture(options, "model", "float32", width, 2))
    store.open()
    return store


def stage(store, token):
    own = store.new_spool()
    own.add(0, [token], np.full((1, 2, 4), token, np.float32).view(np.uint8))
    store.stage(own, own.close([token], Capture(key=f"key{token}")))


def published_tokens(folder, name):
    if name == "speculators":
        found = [(ids, states) for ids, _, states in read_records(folder)]
    else:
        files = [torch.load(path) for path in folder.glob("data_*")]
        records = [record for each in files for record in each] if name == "trtllm" else files
        found = [(each["input_ids"].tolist(), each["hidden_state"]) for each in records]
    assert all((states == token).all() for [token], states in found)
    return sorted(token for [token], _ in found)


def test_a_spent_quota_stops_capture_and_not_generation(tiny, tmp_path, caplog):
    options = capturing(tmp_path, disk_quota_gib=70_000 / 2**30)
    llm = make_llm(tiny, **options)
    results = [llm.generate(PROMPT, PARAMS)[0] for _ in range(4)]
    metrics = read_metrics(llm.metrics())
    assert [metrics[f"capture_{name}"] for name in ("records/saved", "records/stopped", "active")] == [2, 1, 0]
    assert "no longer saved" in caplog.text and "disk_quota_gib" in caplog.text
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 32]
    assert_captured(tmp_path, tiny, [PROMPT] * 2, tokens_of(results[:2]))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= metrics["capture_directory_bytes"] <= 70_000
    assert generate_counted(make_llm(tiny, **options), PROMPT, PARAMS)[1]["capture_records/saved"] == 0


@pytest.mark.parametrize("name", formats.FORMATS)
def test_a_full_disk_stops_capture_and_the_next_run_publishes_what_was_whole(tiny, tmp_path, caplog, monkeypatch, name):
    def fills_up(path, mode):
        is_final = Path(path).name == "draft" and any(tmp_path.glob(".outrider/staged/*"))
        return open("/dev/full", mode) if is_final else spool.open_private(path, mode)

    options = capturing(tmp_path, format=name, write_interval=1)
    with monkeypatch.context() as patch:
        patch.setattr(formats, "open_private", fills_up)
        for _ in range(2):
            llm = make_llm(tiny, **options)
            assert len(tokens_of(llm.generate(PROMPT, PARAMS))[0]) == 4
            assert read_metrics(llm.metrics())["capture_active"] == 0
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 2
    make_llm(tiny, **options)
    assert len([*tmp_path.glob("data_*"), *tmp_path.glob("hidden_states/*")]) == 1


@pytest.mark.parametrize("name", formats.FORMATS)
def test_a_writer_that_dies_at_any_rename_loses_and_repeats_no_staged_record(tmp_path, monkeypatch, name):
    class Death(BaseException):
        pass

    for last in itertools.count():
        folder, staged, calls = tmp_path / str(last), [], itertools.count()
        doomed, other = (open_store(folder, format=name, write_interval=2) for _ in range(2))

        def dying(move, calls=calls, last=last):
            def call(*paths):
                if next(calls) == last:
                    raise Death
                move(*paths)

            return call

        with monkeypatch.context() as patch, suppress(Death):
            for move in ("rename", "replace"):
                patch.setattr(os, move, dying(getattr(os, move)))
            for token in (1, 2, 3):
                stage(doomed, token)
                staged.append(token)
                doomed.publish(is_flush=token == 3)
        stage(other, 9)
        other.publish(is_flush=True)
        assert published_tokens(folder, name) == [*staged, 9]
        assert other.keys() == {f"key{token}" for token in (*staged, 9)}
        if next(calls) <= last:
            break
    assert last > 10


def test_only_a_dead_writers_beginnings_are_removed(tmp_path):
    stores = [open_store(tmp_path) for _ in range(2)]
    folders = [store.new_spool().folder for store in stores]
    stores.pop()
    gc.collect()
    open_store(tmp_path)
    assert [folder.exists() for folder in folders] == [True, False]


def test_writers_side_by_side_share_the_numbers(tmp_path):
    def write(first):
        store = open_store(tmp_path, write_interval=3)
        for token in range(first, first + 20):
            stage(store, token)
            store.publish(is_flush=token % 10 == 9)

    threads = [threading.Thread(target=write, args=(first,)) for first in (0, 20, 40, 60)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert published_tokens(tmp_path, "speculators") == list(range(80))


@pytest.mark.slow
@pytest.mark.parametrize("name", formats.FORMATS)
def test_a_record_of_4_gib_takes_little_memory(tmp_path, name):
    def anonymous_bytes():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    def watch():
        while not is_done.wait(0.01):
            samples.append(anonymous_bytes())

    store, is_done = open_store(tmp_path, 4096, format=name), threading.Event()
    own, rows = store.new_spool(), np.ones((1024, 2, 4096), np.float32).view(np.uint8)
    samples = [anonymous_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    for position in range(0, 2**17, 1024):
        own.add(position, [7] * 1024, rows)
    store.stage(own, own.close([7] * 2**17, Capture()))
    store.publish(is_flush=True)
    is_done.set()
    assert max(samples) - samples[0] < 2**27
    [path] = [*tmp_path.glob("data_*"), *tmp_path.glob("hidden_states/*")]
    assert path.stat().st_size > 2**32
    if name == "speculators":
        assert safe_open(path, "pt").get_slice("hidden_states")[2**17 - 1 :].sum() == 2 * 4096
    else:
        saved = torch.load(path, mmap=True)
        assert (saved[0] if name == "trtllm" else saved)["hidden_state"][..., -1, :].sum() == 4096
    path.unlink()
