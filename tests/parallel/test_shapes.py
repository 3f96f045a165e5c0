"""Every batch that fits a CUDA graph finds one that was captured, and all EP ranks find the same one."""

import random

import pytest
import torch

from outrider.engine.config.engine_config import EngineConfig, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.execution.batch.attention import AttentionBuilder, is_long_chunk
from outrider.engine.execution.batch.inputs import RequestInput
from outrider.engine.execution.batch.shapes import PassShapes
from outrider.engine.messages import BatchSizes
from outrider.engine.scheduling.coordinator import merge_sizes
from outrider.engine.startup.sources import read_model
from outrider.kernels.attention.cudnn import DenseAttention
from tests.support.servers import ROOT
from tests.support.threaded import layout


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3-cut", "qwen3-next-cut"])
@pytest.mark.parametrize("dp_size", [1, 3])
def test_mixed_batches_of_up_to_1024_rows(monkeypatch, name, dp_size):
    monkeypatch.setattr("outrider.kernels.dispatch.runs_triton", lambda _: True)
    folder, chance = ROOT / "benchmarks/shapes" / name, random.Random(0)
    options = parse_options({"model": str(folder), "max_num_seqs": 40, **layout(dp=dp_size, ep=True)})
    spec = read_model(options, str(folder), folder, {})[1]
    config = EngineConfig(options, ModelSource(spec, None, 4096), None, "cuda", "", 8192, 2, (), frozenset(), "")
    config = config.with_default_num_seqs(40)
    attention = AttentionBuilder(config, spec, torch.empty(0, dtype=torch.bfloat16))
    shapes, graph_rows = PassShapes(config, attention, [1, 2, 4], bool(spec.recurrent)), []
    for _ in range(300):
        lengths = [
            chance.choices([1, 2, 4, 33, 66, 300], [9, 9, 9, 1, 1, 1], k=chance.randint(1, 40)) for _ in range(3)
        ]
        busy = lengths[: chance.randint(1, dp_size)]
        header = merge_sizes(config, 0, [BatchSizes(sum(each), max(each), 0, 0, len(each), 0) for each in busy])
        assert header.use_graph == (max(map(sum, busy)) <= 1024)
        if header.use_graph:
            batches = [[RequestInput(0, 0, [0] * length, 1) for length in each] for each in [*busy, []][:dp_size]]
            [shape] = {shapes.choose(inputs, header) for inputs in batches}
            assert shape.num_rows in config.graph_sizes and shape in shapes.of_graphs(shape.num_rows)
            for inputs in batches:
                parts = attention.stage(inputs, shape.attention, is_graph=True)()._parts
                tiles = [
                    tile for part in parts for tile in zip(part.starts.tolist(), part.lengths.tolist(), strict=True)
                ]
                covered = sorted(row for start, length in tiles for row in range(start, start + length))
                assert covered == [*range(sum(len(each.token_ids) for each in inputs))]
            graph_rows.append(shape.num_rows)
    assert max(graph_rows) == 1024


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3-cut"])
@pytest.mark.parametrize(("rows", "max_len"), [(8192, 40_000), (2048, 6000), (900, 40_000), (8192, 600)])
def test_the_warm_up_reaches_cudnn_if_any_request_can(name, rows, max_len):
    folder = ROOT / "benchmarks/shapes" / name
    options = parse_options({"model": str(folder)})
    spec = read_model(options, str(folder), folder, {})[1]
    config = EngineConfig(options, ModelSource(spec, None, max_len), None, "cuda", "", rows, 2, (), frozenset(), "")
    attention, longest = AttentionBuilder(config, spec, torch.empty(0)), min(rows, max_len)
    attention.dense = DenseAttention(rows, max_len, torch.device("cpu"))
    chunks = list(attention.warm_up_chunks())
    assert bool(chunks) == is_long_chunk(spec, max_len - longest, longest)
    assert all(start >= 0 and count <= rows and is_long_chunk(spec, start, count) for start, count in chunks)
    assert not chunks or sum(chunks[0]) == max_len
