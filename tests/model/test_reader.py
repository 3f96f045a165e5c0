"""The safetensors reader, against the library that wrote the files."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import ParallelLayout
from outrider.engine.startup.resolve import resolve
from outrider.models.decoder import load_decoder, open_weights
from outrider.models.errors import StartupError
from outrider.models.parallel.state import ParallelState
from outrider.models.weights import reader
from outrider.models.weights.checkpoint import Checkpoint, WeightRead
from outrider.models.weights.reader import SafetensorsReader
from outrider.models.weights.stored import ALL
from tests.parallel.test_shards import save

CPU = torch.device("cpu")


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(reader, "_TASK_BYTES", 256)
    monkeypatch.setattr(reader, "_AHEAD_BYTES", 2048)


def open_files(folder):
    return [each for each in Path("/proc/self/fd").iterdir() if folder in each.resolve().parents]


@pytest.mark.parametrize("seed", range(10))
def test_any_part_in_any_order_equals_the_librarys(seed, tmp_path, monkeypatch, small_window):
    rng, expected, preadv = random.Random(seed), {}, os.preadv

    def in_short_reads(descriptor, buffers, offset):
        """As a network volume may."""
        return min(preadv(descriptor, buffers, offset), 100)

    if seed % 2:
        monkeypatch.setattr(os, "preadv", in_short_reads)
    for number in range(3):
        tensors = {}
        for index in range(20):
            shape = [rng.randint(1, 30) for _ in range(rng.randrange(3))]
            tensors[f"{number}.{index}"] = torch.randn(shape).to(rng.choice([torch.bfloat16, torch.half, torch.float]))
        save_file(tensors, tmp_path / f"{number}.safetensors", metadata={"format": "pt"})
        expected |= load_file(tmp_path / f"{number}.safetensors")

    def part_of(shape):
        cuts = [rng.choice([ALL, slice(first := rng.randrange(size), rng.randint(first + 1, size))]) for size in shape]
        return tuple(cuts[: rng.randrange(3)])

    planned = [WeightRead(name, part_of(expected[name].shape), False) for name in rng.sample(sorted(expected), 50)]
    made = [read for read in planned if rng.random() < 0.9]
    for name in rng.sample(sorted(expected), 5):
        made.insert(rng.randrange(len(made)), WeightRead(name, (), False))
    checkpoint = Checkpoint(tmp_path, torch.float32, CPU)
    with checkpoint.reading_ahead(planned):
        for name, part, _ in made:
            assert torch.equal(checkpoint.take(name, part=part), expected[name][part].float())
            assert checkpoint._reader._started_bytes <= 2048 + 30 * 30 * 4
    assert not open_files(tmp_path)


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}], ids=["plain", "online-fp8"])
@pytest.mark.parametrize("name", ["granite", "mixtral"])
def test_a_rank_opens_each_file_once_and_reads_every_weight_ahead(name, options, tmp_path, monkeypatch, small_window):
    spec = resolve(parse_options({"model": save(name, tmp_path), **options})).target.spec
    opened, unplanned, real_open, read = Counter(), [], os.open, SafetensorsReader.read
    monkeypatch.setattr(os, "open", lambda path, *args: opened.update([path]) or real_open(path, *args))
    layout = ParallelLayout(2)
    weights = open_weights(spec, tmp_path, torch.float32, CPU, ParallelState(layout.shard(layout.actor_id_of(1))))

    def noting(self, span):
        unplanned.extend([] if span in self._started else [span])
        return read(self, span)

    monkeypatch.setattr(SafetensorsReader, "read", noting)
    load_decoder(spec, weights, 8)
    assert not unplanned
    assert {opened[path] for path in tmp_path.glob("*.safetensors")} == {1}


def with_header(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "ends too early"),
        (b"version https://git-lfs.github.com/spec/v1\n", "whole header"),
        (with_header(b"{not json"), "JSON"),
        (with_header(b'{"\xff": 1}'), "UTF-8"),
        (with_header([]), "Expected `object`"),
        (with_header(entry(shape="2")), "Expected `array`"),
        (with_header(entry(shape=[-1, -2])), ">= 0"),
        (with_header(entry(shape=[3])), "wrong offsets for w"),
        (with_header(entry(data_offsets=[4, 8], shape=[1])), "wrong offsets for w"),
        (with_header(entry(), bytes(7)), "its header describes"),
        (with_header(entry(), bytes(9)), "its header describes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(StartupError, match=f"cannot read the weights in .*model.safetensors .*{cause}"):
        Checkpoint(tmp_path, torch.float32, CPU)


def test_a_file_that_shrinks_during_the_load_is_named(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(with_header(entry()))
    checkpoint = Checkpoint(tmp_path, torch.float32, CPU)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(StartupError, match="ends too early"), checkpoint.reading_ahead([WeightRead("w", (), False)]):
        checkpoint.take("w")
