"""Every batch that fits a CUDA graph finds one that was captured, and all EP ranks find the same one."""

import random

import pytest
import torch

from outrider.engine.config.engine_config import EngineConfig, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.execution.batch.inputs import RequestInput, stage_rows
from outrider.engine.execution.batch.shapes import PassShapes
from outrider.engine.messages import BatchSizes
from outrider.engine.scheduling.coordinator import merge_sizes
from outrider.engine.startup.sources import read_model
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
    shapes, graph_rows = PassShapes(config, spec, torch.empty(0, dtype=torch.bfloat16), [1, 2, 4]), []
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
            assert all(stage_rows(each, 1024, shape.tiling.tile_rows, 0)[1] <= shape.max_tiles for each in batches)
            graph_rows.append(shape.num_rows)
    assert max(graph_rows) == 1024
