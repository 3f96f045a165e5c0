"""Packed rows and the symmetric-memory kernels, against their twins. Plain tensors stand in for other ranks' memory."""

from functools import partial

import pytest
import torch

from outrider.kernels.collectives import all_reduce, barrier, routed_reads
from outrider.kernels.collectives.packed_rows import PackedRows, RowFormat, pack_rows_torch, pack_rows_triton
from outrider.kernels.linear.fp8_gemm import quantize_rows_torch
from outrider.kernels.linear.fp8_matrix import FP8
from outrider.kernels.linear.matrix import as_dtype, stack_experts
from outrider.kernels.moe.fused_moe import ExpertWeights, fused_experts_triton
from outrider.kernels.moe.fused_moe_fp8 import fused_experts_fp8_triton
from outrider.kernels.moe.pair_sums import sum_pairs_triton
from outrider.kernels.moe.routing import NO_EXPERT, RoutingRule, list_pairs_triton
from tests.kernel.test_fp8_gemm import fp8_matrix
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, ints, randn, routed, summed

RULE, WIDTH = RoutingRule(3, False, 1, 1, True, 1.0), 264
EXPERTS = (range(2), range(2, 5), range(5, 16))
TAG = ints(list(range(8)))


def empty_rows(count, form):
    return PackedRows(torch.full((count, form.row_words), 7, dtype=torch.int32, device=DEVICE), form)


@pytest.mark.parametrize("pack_rows", [pack_rows_triton, pack_rows_torch])
@pytest.mark.parametrize("dtype", [*DTYPES, FP8], ids=str)
@pytest.mark.parametrize("sent", [range(2, 5), range(9, 6)], ids=["some", "none"])
def test_packed_rows_unpack_to_what_was_sent(pack_rows, dtype, sent):
    rows = quantize_rows_torch(randn(6, WIDTH)) if dtype == FP8 else randn(6, WIDTH, dtype=dtype)
    routing, out, own = routed(randn(6, 16), RULE), empty_rows(4, RowFormat(3, WIDTH, dtype)), list(sent)
    pack_rows(TAG, rows, routing, sent, out)
    assert out.words[:, :8].tolist() == [TAG.tolist()] * 4
    assert out.topk_ids.tolist() == routing.topk_ids[own].tolist() + [[NO_EXPERT] * 3] * (4 - len(own))
    assert torch.equal(out.weights[: len(own)], routing.weights[own])
    assert torch.equal(as_dtype(out.rows, torch.float32)[: len(own)], as_dtype(rows, torch.float32)[own])


@pytest.mark.parametrize("is_fp8", [True, False])
def test_the_experts_read_packed_rows_where_they_are(is_fp8):
    dtype, local = DTYPES[-1], range(2, 5)
    shapes = ((256, 256), (256, 128))
    weights = ExpertWeights(*(stack_experts((fp8_matrix(*s, "block", e) for e in local), 3, dtype) for s in shapes))
    rows, experts = quantize_rows_torch(randn(20, 256)), partial(fused_experts_fp8_triton, weights, 6, dtype)
    if not is_fp8:
        rows = rows.dequantized(dtype)
        experts = partial(fused_experts_triton, ExpertWeights(*(each.dequantized(dtype) for each in weights[:2])), 6)
    routing, packed = (
        routed(randn(20, 6), RULE, local=local),
        empty_rows(20, RowFormat(3, 256, FP8 if is_fp8 else dtype)),
    )
    pack_rows_triton(TAG, rows, routing, range(20), packed)
    listed = list_pairs_triton(packed.topk_ids, packed.weights, local)
    ours = summed(experts(packed.rows, listed), listed, local, sum_pairs_triton)
    assert ours.any() and torch.equal(ours, summed(experts(rows, routing), routing, local, sum_pairs_triton))


def test_an_fp8_row_of_deepseek_takes_half_the_bytes():
    assert [4 * RowFormat(8, 7168, dtype).row_words for dtype in (FP8, torch.bfloat16)] == [7552, 14464]


@pytest.mark.parametrize("read_rows", [routed_reads.read_rows_triton, routed_reads.read_rows_torch])
def test_a_rank_reads_the_values_of_its_own_rows_only(read_rows):
    form = RowFormat(3, WIDTH, torch.float32)
    everyones, out = empty_rows(15, form), empty_rows(15, form)
    pack_rows_torch(TAG, randn(14, WIDTH), routed(randn(14, 16), RULE), range(14), everyones)
    sent = tuple(each.clone() for each in everyones.words.split(5))
    read_rows(sent[1], sent, EXPERTS[1], out)
    is_own = ((everyones.topk_ids >= 2) & (everyones.topk_ids < 5)).any(1)
    assert 0 < is_own.sum() < 14 and torch.equal(out.words[is_own], everyones.words[is_own])
    assert torch.equal(out.topk_ids, everyones.topk_ids) and (out.words[~is_own, form.header_words :] == 7).all()


@pytest.mark.parametrize("sum_replies", [routed_reads.sum_replies_triton, routed_reads.sum_replies_torch])
def test_only_the_replies_of_a_rows_own_ranks_are_summed(sum_replies):
    ids, replies = ints([[0, 1, 9], [3, 4, 2], [NO_EXPERT] * 3]), randn(3, 3, WIDTH)
    expected = torch.stack([replies[0, 0] + replies[2, 0], replies[1, 1], 0 * replies[0, 2]])
    replies[1, 0] = replies[0, 1] = replies[2, 1] = replies[:, 2] = torch.nan
    sum_replies(out := randn(3, WIDTH), tuple(each.clone() for each in replies), ids, EXPERTS)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("kind", ["triton", "torch"])
def test_an_all_reduce_can_begin_while_a_slow_rank_reads_the_last(kind):
    publish, sum_published = (getattr(all_reduce, f"{name}_{kind}") for name in ("publish", "sum_published"))
    parts, buffers = randn(3, 5, WIDTH), tuple(randn(2, 2048, seed=rank) for rank in range(3))
    for part, buffer in zip(parts, buffers, strict=True):
        publish(part, buffer, ints([4]).long())
    publish(randn(5, WIDTH, seed=9), buffers[0], ints([5]).long())
    sum_published(out := randn(5, WIDTH), buffers, ints([5]).long())
    assert torch.equal(out, parts[0] + parts[1] + parts[2])


@pytest.mark.parametrize("wait", [barrier.barrier_triton, barrier.barrier_torch])
@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_barrier_ends_when_all_have_come_or_it_is_aborted(wait, is_aborted):
    arrivals = tuple(ints([4, 4, 4] if is_aborted else [5, 4, 6]).long() for _ in range(3))
    flag = torch.tensor([is_aborted], dtype=torch.int32, pin_memory=ON_GPU)
    wait(arrivals[1], barrier.Signals(arrivals, flag), 1)
    assert [int(each[1]) for each in arrivals] == [5, 5, 5]
