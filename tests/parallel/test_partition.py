"""Which layers each pipeline stage gets."""

import json
from itertools import combinations, pairwise

import numpy as np
import pytest

from outrider.engine import StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.models.decoder import weight_shapes
from outrider.models.parallel.stages import even_partition
from tests.operations.test_check import LLAMA, SHAPES, check  # noqa: F401
from tests.parallel.test_pipeline import assert_accepts_as_one_rank, saved  # noqa: F401
from tests.support.engines import tiny_options
from tests.support.gemma4 import save_assistant
from tests.support.threaded import layout

GLM = """--hf-overrides '{"num_hidden_layers": 78, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}'"""
MTP = "-sc.method=mtp -sc.num_speculative_tokens=3"


@pytest.mark.parametrize("seed", range(20))
def test_no_partition_is_more_even(seed):
    chance = np.random.default_rng(seed)
    costs, pp_size = chance.integers(1, 20, 10).tolist(), int(chance.integers(2, 6))
    starts = sorted(chance.permutation(range(1, 10))[:6].tolist())

    def squares(cuts):
        return sum(sum(costs[start:end]) ** 2 for start, end in pairwise([0, *cuts, 10]))

    *cuts, end = np.cumsum(even_partition(costs, starts, pp_size))
    assert end == 10 and set(cuts) <= set(starts)
    assert squares(cuts) == min(map(squares, combinations(starts, pp_size - 1)))


@pytest.mark.parametrize(
    ("model", "flags", "partition"),
    [
        # The LM head is as large as 2.4 layers.
        (LLAMA, "-pp 2", [17, 15]),
        (LLAMA, "-pp 4", [9, 9, 8, 6]),
        # A draft model is larger than a tenth of the layers.
        (LLAMA, f"-pp 2 -sc.model={SHAPES}/llama-3.2-1b -sc.num_speculative_tokens=5", [18, 14]),
        (LLAMA, "-pp 2 --pp-layer-partition 10,22", [10, 22]),
        (LLAMA, "-pp 2 --pp-layer-partition 10 22", [10, 22]),
        (LLAMA, "-pp 2 --pp-layer-partition '[10, 22]'", [10, 22]),
        # Its three dense layers are small, and each pass of its head is as large as a layer.
        (SHAPES / "glm-5-cut", f"{GLM} -tp 8 -pp 2 --max-model-len 64K", [41, 37]),
        (SHAPES / "glm-5-cut", f"{GLM} -tp 8 -pp 2 --max-model-len 64K {MTP}", [42, 36]),
    ],
)
def test_the_stage_that_samples_and_drafts_gets_fewer_layers(check, model, flags, partition):  # noqa: F811
    plan = check(model, f"--gpu-memory-gib 80 {flags}")
    assert (plan["problems"], plan["pp_layer_partition"]) == ([], partition)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{GLM} -tp 8", "too little memory: the weights need"),
        (f"{GLM} -tp 8 -pp 2 --pp-layer-partition 76,2", "another pp_layer_partition"),
        ("-pp 6", "pipeline_parallel_size is 6, but the model has only 5 layers"),
    ],
)
def test_check_refuses_stages_that_cannot_work(check, flags, message):  # noqa: F811
    [problem] = check(SHAPES / "glm-5-cut", f"--gpu-memory-gib 80 {flags}")["problems"]
    assert message in problem


def test_a_stage_reads_only_its_own_layers(saved):  # noqa: F811
    config = resolve(parse_options({"model": saved("gemma3"), **layout(pp=3)}))
    spec, shards = config.target.spec, map(config.layout.shard, config.layout.ranks_of(0))
    names = [set(weight_shapes(spec, shard)) for shard in shards]
    for number, own in enumerate(names):
        assert {name.split(".")[2] for name in own if ".layers." in name} == {str(number)}
    assert ["model.embed_tokens.weight" in own for own in names] == [True, False, True]
    assert set.union(*names) == set(weight_shapes(spec))


def test_a_stage_begins_at_a_layer_with_an_indexer(check):  # noqa: F811
    overrides = {"num_hidden_layers": 9, "indexer_types": ["full"] * 3 + ["shared"] * 6}
    plan = check(SHAPES / "glm-5-cut", f"--gpu-memory-gib 140 -pp 3 --hf-overrides '{json.dumps(overrides)}'")
    assert plan["pp_layer_partition"] == [1, 1, 7]


def test_the_last_stage_holds_the_layers_that_an_assistant_reads(saved, tmp_path):  # noqa: F811
    """The last sliding layer is the fourth of six."""
    model, assistant = saved("experts"), save_assistant(tmp_path, "experts")
    assert resolve(parse_options({"model": model, **tiny_options(assistant, **layout(pp=3))})).pp_partition[-1] == 3
    assert_accepts_as_one_rank(layout(pp=3), model, assistant)
    for sizes, remedy in ((layout(pp=5), "Lower"), (layout(pp=2) | {"pp_layer_partition": [4, 2]}, "Give that more")):
        with pytest.raises(StartupError, match=f"the assistant reads the KV of layer 3.* {remedy}"):
            resolve(parse_options({"model": model, **tiny_options(assistant, **sizes)}))


def test_a_recurrent_models_transfer_has_one_partition_whatever_the_drafter(check):  # noqa: F811
    model, flags = SHAPES / "qwen3-next-cut", "--gpu-memory-gib 140 -pp 2 --hf-overrides"
    flags += f" '{json.dumps({'num_hidden_layers': 48, 'layer_types': None})}'"
    transfer = "--kv-transfer-config {}"
    plain, drafted, sent = (
        check(model, f"{flags} {more}")["pp_layer_partition"] for more in ("", MTP, f"{MTP} {transfer}")
    )
    assert sent == plain != drafted


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", layout(pp=3), "pipeline_parallel_size is 3, but the model has only 2 layers"),
        ("glm-5", layout(pp=3), "has only 2 runs of layers that share an indexer"),
        ("shared", layout(pp=2), "later layers read the KV or the embeddings of earlier ones"),
        ("llama", {"pipeline_parallel_size": 0}, "pipeline_parallel_size: Input should be greater than or equal to 1"),
        ("llama", {"pp_layer_partition": "1,1"}, "needs one number for each stage. pipeline_parallel_size is 1"),
        ("llama", layout(pp=2) | {"pp_layer_partition": "1,2"}, "adds up to 3 layers, but the model has 2"),
        ("llama", layout(pp=2) | {"pp_layer_partition": "2,0"}, "pp_layer_partition.1: Input should be greater than 0"),
        (
            "llama",
            layout(pp=2) | {"pp_layer_partition": "1;1"},
            "pp_layer_partition.0: Input should be a valid integer",
        ),
        ("glm-5", layout(pp=2) | {"pp_layer_partition": [1, 2]}, "layer 1, which shares the indexer.* the layers 2"),
    ],
)
def test_stages_that_cannot_work_are_refused(saved, name, options, message):  # noqa: F811
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": saved(name), **options}))
