import random
from dataclasses import replace

import pytest
import torch

from outrider.kernels.attention import split_kv
from outrider.kernels.attention.backends import cudnn_prefill
from outrider.kernels.attention.backends.cudnn_prefill import Chunk, CudnnAttention
from outrider.kernels.attention.backends.triton_paged import TritonAttention
from outrider.kernels.attention.cudnn import CudnnDenseAttention, DenseAttention, open_cudnn
from outrider.kernels.attention.metadata import LayerCache, MLAQueries, UpProjections
from outrider.kernels.attention.tiling import Tiles, Tiling, gqa_tiling, mla_tiling
from outrider.kernels.dispatch import is_hopper
from tests.support.tensors import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_close,
    attend,
    attend_in_float32,
    filled_cache,
    paged_batch,
    randn,
    with_twin,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize(
    ("group", "head_dim", "query_len", "max_splits", "window", "block_size"),
    [
        (4, 128, 1, 5, None, 16),
        (3, 64, 5, 1, None, 16),
        (1, 80, 5, 3, 70, 5),
        (7, 16, None, 1, 9, 16),
        (4, 128, None, 2, None, 32),
    ],
)
def test_attention_equals_its_twin(dtype, group, head_dim, query_len, max_splits, window, block_size):
    runs = [(0, 1), (0, 37), (63, 1), (62, 5), (260, 3)]
    tiling = gqa_tiling(query_len, 2 * group, 2, head_dim, dtype, is_hopper(DEVICE))._replace(
        max_splits=max_splits, merge_cost=0
    )
    batch = paged_batch(runs, tiling, block_size)
    cache, queries = filled_cache(batch, runs, head_dim, dtype), randn(47, 2 * group, head_dim, dtype=dtype, seed=9)
    assert_close(attend(batch, queries, cache, window), attend_in_float32(batch, queries, cache, window))


@each_dtype
@pytest.mark.parametrize("max_splits", [1, 3])
def test_attention_never_loads_what_lies_before_a_heads_first_position(dtype, max_splits):
    runs = [(2, 5), (70, 1)]
    batch = paged_batch(runs, gqa_tiling(1, 8, 2, 16, dtype)._replace(max_splits=max_splits))
    batch.first_position = 2
    cache, queries = filled_cache(batch, runs, 16, dtype), randn(6, 8, 16, dtype=dtype, seed=9)
    for part in cache[:2]:
        part[batch.block_table[:, :1] * 16 + torch.arange(2, device=part.device)] = torch.nan
    assert_close(attend(batch, queries, cache), attend_in_float32(batch, queries, cache))


@pytest.mark.parametrize("max_splits", [1, 3])
def test_attention_never_loads_what_lies_before_the_window(max_splits):
    runs, dtype = [(100, 5), (170, 1)], DTYPES[-1]
    batch = paged_batch(runs, gqa_tiling(5, 8, 2, 128, dtype, is_hopper(DEVICE))._replace(max_splits=max_splits))
    cache, queries = filled_cache(batch, runs, 128, dtype), randn(6, 8, 128, dtype=dtype, seed=9)
    for part in cache[:2]:
        for request_index, (start, _) in enumerate(runs):
            part[batch.slots_of(request_index, torch.arange(start - 19, device=part.device))] = torch.nan
    assert_close(attend(batch, queries, cache, 20), attend_in_float32(batch, queries, cache, 20))


@each_dtype
@pytest.mark.parametrize(("max_splits", "window", "is_invariant"), [(1, None, False), (3, 20, False), (1, 20, True)])
def test_a_sink_takes_its_share_of_the_softmax(dtype, max_splits, window, is_invariant):
    runs, sinks = [(0, 5), (300, 1)], 3 * randn(6)
    tiling = gqa_tiling(5, 6, 2, 16, dtype)._replace(max_splits=max_splits, merge_cost=0, is_invariant=is_invariant)
    batch = paged_batch(runs, tiling)
    cache, queries = filled_cache(batch, runs, 16, dtype), randn(6, 6, 16, dtype=dtype, seed=9)
    expected = attend_in_float32(batch, queries, cache, window, None, None, sinks)
    assert_close(attend(batch, queries, cache, window, None, None, sinks), expected)
    assert_close(attend(with_twin(batch), queries, cache, window, None, None, sinks), expected)


def split(runs, tiling, function=split_kv.split_tiles_triton):
    batch = paged_batch(runs, tiling, block_size=4096)
    work = function(batch.positions, batch, batch.backend._parts[0])
    num_splits, num_merges = work.counts.tolist()
    assert num_splits <= len(work.splits) and num_merges <= len(work.merges)
    merges = work.merges[:num_merges, :3].tolist()
    assert all(part + count <= work.max_parts for _, part, count in merges)
    return work.splits[:num_splits].tolist(), merges


@pytest.mark.parametrize("seed", range(12))
def test_the_splits_equal_their_twins_and_fit_their_tables(seed):
    chance = random.Random(seed)
    runs = [(int(2 ** chance.uniform(0, 15)), chance.randint(1, 6)) for _ in range(chance.choice([1, 3, 20, 270]))]
    sizes = {"wave": chance.choice([1, 7, 48]), "merge_cost": chance.choice([0, 6])}
    tiling = Tiling(4, max_splits=16, is_invariant=seed % 4 == 0, **sizes)
    assert split(runs, tiling) == split(runs, tiling, split_kv.split_tiles_torch)


def test_a_long_context_among_short_ones_gets_the_splits():
    splits, merges = split([(100, 1)] * 20 + [(30_000, 1)], gqa_tiling(1, 32, 8, 128, torch.bfloat16))
    assert [line[6] for line in splits[:20]] == [1] * 20
    assert len(merges) == 1 and len(splits) - 20 >= 16


def with_chunks(runs, tiling, dtype):
    """Runs of over 20 rows are cuDNN's, or its twin's where that cannot run."""
    batch, chunks, end = paged_batch(runs, tiling), [], 0
    [tiles] = batch.backend._parts
    lengths = tiles.lengths.clone()
    for request_index, (start, count) in enumerate(runs):
        end += count
        if count > 20:
            chunks.append(Chunk(slice(end - count, end), request_index, start))
            lengths[(tiles.starts >= end - count) & (tiles.starts < end)] = 0
    dense = (CudnnDenseAttention if ON_GPU and dtype.itemsize == 2 else DenseAttention)(256, 1000, DEVICE)
    backend = CudnnAttention(chunks, TritonAttention([tiles._replace(lengths=lengths)]), dense)
    return replace(batch, backend=backend), with_twin(batch)


MIXED = [(40, 1), (300, 70), (9, 3), (0, 131), (990, 2)]


@each_dtype
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (50, False), (None, True), (50, True)])
def test_long_chunks_among_decoding_rows(dtype, window, has_sinks):
    batch, twin = with_chunks(MIXED, gqa_tiling(1, 8, 2, 64, dtype)._replace(max_splits=1), dtype)
    cache, queries = filled_cache(batch, MIXED, 64, dtype), randn(207, 8, 64, dtype=dtype, seed=9)
    rest = (window, 0.1, None, torch.arange(8.0, device=DEVICE) if has_sinks else None)
    assert_close(attend(batch, queries, cache, *rest), attend_in_float32(twin, queries, cache, *rest))


@each_dtype
@pytest.mark.parametrize(("runs", "max_bytes"), [(MIXED, 2**30), ([(0, 30), (900, 25)], 2**19)])
def test_expanded_latents_give_what_the_absorbed_form_gives(dtype, runs, max_bytes, monkeypatch):
    monkeypatch.setattr(cudnn_prefill, "MAX_EXPANDED_BYTES", max_bytes)
    batch, twin = with_chunks(runs, mla_tiling(4, 64, 32, dtype)._replace(max_splits=1), dtype)
    cache, rows = filled_cache(batch, runs, 64, dtype, 1, 32), len(batch.positions)
    rope, nope = randn(rows, 4, 64, dtype=dtype, seed=20), randn(rows, 4, 128, dtype=dtype, seed=21)
    up = UpProjections(randn(4, 32, 128, dtype=dtype, seed=22) / 6, randn(4, 128, 32, dtype=dtype, seed=23) / 6)

    def run(own, to):
        projections, own_cache = UpProjections(*(x.to(to) for x in up)), LayerCache(*(x.to(to) for x in cache[:2]))
        queries = MLAQueries(rope.to(to), nope.to(to), own.backend.absorb(nope.to(to), projections, own))
        return own.backend.attend_latent(queries, own_cache, own, projections, 0.07)

    assert_close(run(batch, dtype), run(twin, torch.float32).to(dtype))


@each_dtype
def test_a_pass_with_a_launch_for_decode_and_one_for_prefill(dtype):
    runs = [(300, 1), (70, 2), (1500, 40)]
    narrow, wide = (gqa_tiling(query_len, 8, 2, 32, dtype, is_hopper(DEVICE)) for query_len in (1, None))
    batch = paged_batch(runs, wide._replace(wave=8, merge_cost=0))
    [tiles] = batch.backend._parts
    decode = Tiles(tiles.starts[:2], tiles.lengths[:2], narrow)
    both = replace(batch, backend=TritonAttention([decode, Tiles(tiles.starts[2:], tiles.lengths[2:], tiles.tiling)]))
    cache, queries = filled_cache(batch, runs, 32, dtype), randn(43, 8, 32, dtype=dtype, seed=9)
    assert_close(attend(both, queries, cache), attend_in_float32(batch, queries, cache))


def test_cudnn_is_used_only_where_it_works(caplog):
    like = randn(1, dtype=torch.float16)
    assert (open_cudnn(256, 1000, [(8, 64), (2, 64), (2, 64)], like) is not None) == ON_GPU
    assert open_cudnn(256, 1000, [(8, 3), (2, 3), (2, 3)], like) is None
    assert "cuDNN's attention does not work here" in caplog.text
