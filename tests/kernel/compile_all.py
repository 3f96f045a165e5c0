"""Compiles every kernel for one GPU architecture without a GPU, and prints the memory that each one needs.

It calls the real launchers, with a driver that only names the target, and stops each launch after compilation.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.runtime import JITFunction, driver

from outrider.engine.execution.batch.request_state import RequestState
from outrider.engine.execution.compiling import show_compiles
from outrider.engine.requests.types import LogprobsRequest
from outrider.engine.supervision.board import StatusBoard
from outrider.kernels import activation, cluster_logits, dispatch, norm, pdl, post_norm, row_copies
from outrider.kernels.attention import cudnn, dsa_indexer, dsa_top_k, mla, normed_rope, rope, tiling
from outrider.kernels.attention.metadata import LayerCache, LayerState
from outrider.kernels.block_convolution import convolve_blocks_triton
from outrider.kernels.collectives import all_reduce, barrier, packed_rows, routed_reads
from outrider.kernels.device_trace import DeviceTrace
from outrider.kernels.inputs import head_rows
from outrider.kernels.inputs.block_rows import BlockRows, prepare_block_triton
from outrider.kernels.inputs.progress import ModelInputs, PlannedRows, Runs
from outrider.kernels.linear import batch_invariant, few_rows, fp8_gemm, fp8_per_token, gemv
from outrider.kernels.linear.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.linear.token_bias import add_token_bias_triton
from outrider.kernels.linear.weight_only.gemm import choose_tiling, weight_only_matmul_triton
from outrider.kernels.linear.weight_only.layer import WeightOnlyLinear
from outrider.kernels.moe import expert_gemv, expert_slots, fused_moe, fused_moe_fp8, pair_sums, routing
from outrider.kernels.moe.epilogue import BiasedSwiGLU
from outrider.kernels.moe.fused_moe_weight_only import weight_only_experts_triton
from outrider.kernels.recurrent import convolution, scan, state_runs
from outrider.kernels.sampling.gaps import score_gaps_triton
from outrider.kernels.sampling.rejection_sample import DraftLogits
from outrider.kernels.sampling.sample import sample_tokens_triton
from outrider.kernels.trace import TRACE_WORDS
from tests.kernel.wgmma_hazards import overwritten_operand
from tests.support.tensors import DEVICE, attend, ints, paged_batch, poisoned_cache, randn, routed, summed
from tests.support.verifying import Verifying, make_new_request
from tests.support.weight_only import random_codes, random_experts

# On Hopper, Triton's code for it can read beyond shared memory.
FAULTING_WGMMA = re.compile(r"wgmma\S+m64n8k8\.f32\.tf32")
RULE = routing.RoutingRule(2, True, 4, 2, True, 2.5)


class AbsentGpu:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def refuse_dropped_loop_variables():
    """Triton carries a variable out of a loop only if one trial pass changes it. Its interpreter carries them all."""
    find_carries = CodeGenerator._find_carries

    def checked(self, loop, outer, *args, **options):
        found = find_carries(self, loop, outer, *args, **options)
        for node in ast.walk(loop):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
                name = ast.unparse(node.targets[0])
                assert name not in outer or name in found[0], f"the loop drops `{ast.unparse(node)}`"
        return found

    CodeGenerator._find_carries = checked


def spilled_bytes(cubin):
    """Of each thread: what did not fit in its registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def launch_layers(dtype):
    hidden = randn(4, 4096, dtype=dtype)
    for update in (hidden, None):
        norm.add_rms_norm_triton(hidden, update, hidden[0], 1e-5)
        row_copies.store_sum_triton(hidden, update, hidden)
    row_copies.gather_rows_triton(hidden, ints([1, 0]))
    activation.silu_mul_triton(hidden)
    activation.gelu_mul_triton(hidden)
    for width in (2048, 5120 + 2048):
        qkv = randn(4, width, dtype=dtype)
        for means in (None, norm.qk_mean_squares_triton(qkv, 1024).repeat(2, 1, 1)):
            norm.full_qk_norm_triton(qkv, qkv[0], qkv[1, :1024], 1e-6, means)
    activation.apply_gate_triton(hidden, hidden, hidden)
    is_hopper = sys.argv[1] == "90"
    for query_len, window, qk_norm in [(5, 4096, None), (None, None, rope.QKNorm(hidden[0], hidden[1], 1e-6))]:
        batch = paged_batch([(100, 4)], tiling.gqa_tiling(query_len, 32, 8, 128, dtype, is_hopper))
        cache = poisoned_cache(batch, 8, 128, dtype)
        queries = rope.rope_and_cache_triton(randn(4, 6144, dtype=dtype), randn(128, 128), qk_norm, cache, batch)
        attend(batch, queries, cache, window)
    for num_tiles in (1, 1000):
        attend(paged_batch([(100, 4)], tiling.invariant_gqa_tiling(num_tiles, 32, 8, 128, dtype)), queries, cache)
    batch_invariant.invariant_sum_triton(hidden[None])
    for rows in (4, 30, 300):
        batch_invariant.invariant_matmul_triton(randn(rows, 1, 512, dtype=dtype), randn(1, 512, 512, dtype=dtype))
    cache = LayerCache(randn(128, 1, 64, dtype=dtype), randn(128, 1, 512, dtype=dtype))
    queries = randn(4, 128, 64, dtype=dtype)
    mla.cache_latent_triton(queries, hidden, mla.LatentNorm(hidden[0, :512], 1e-5), randn(128, 64), cache, batch)
    for heads in (16, 128):
        batch = paged_batch([(100, 4)], tiling.mla_tiling(heads, 64, 512, dtype, is_hopper))
        batch.first_position = 1
        attend(batch, queries[:, :heads], cache, None, 0.1, randn(4, heads, 512, dtype=dtype))
    weights = fused_moe.ExpertWeights(randn(8, 512, 512, dtype=dtype), randn(8, 512, 256, dtype=dtype))
    for rows in (1, 64, 128, 256):
        routes = routed(randn(rows, 8), RULE, randn(8), route=routing.route_triton)
        pairs = fused_moe.fused_experts_triton(weights, 8, randn(rows, 512, dtype=dtype), routes)
    summed(pairs, routes, sum_pairs=pair_sums.sum_pairs_triton)
    expert_slots.to_slots_triton(routes.topk_ids, expert_slots.SlotTable(ints([0]), ints([0, 1]), ints([0]).long()), 0)


def launch_gpt_oss():
    dtype = torch.bfloat16
    for query_len in (1, None):
        batch = paged_batch([(200, 4)], tiling.gqa_tiling(query_len, 64, 8, 64, dtype, sys.argv[1] == "90"))
        attend(batch, randn(4, 64, 64, dtype=dtype), poisoned_cache(batch, 8, 64, dtype), 128, None, None, randn(64))
    cudnn._leave_share_to_sinks[(1,)](randn(1, 64, 64, dtype=dtype), randn(64, 8), randn(64), 64, 8, 64)
    swiglu, rows = BiasedSwiGLU(randn(8, 640), randn(8, 512), 7.0), randn(300, 512, dtype=dtype)
    packed, wide = random_experts("mxfp4", 8, 512, 320, dtype)
    weight_only_experts_triton(packed._replace(swiglu=swiglu), 8, rows, routes := routed(randn(300, 8), RULE))
    fused_moe.fused_experts_triton(
        fused_moe.ExpertWeights(wide.up.to(dtype), wide.down.to(dtype), swiglu), 8, rows, routes
    )


def launch_gelu_experts():
    dtype, rows = torch.bfloat16, randn(300, 2816).bfloat16()
    routes = routing.route_triton(randn(300, 8), None, RULE, ints([1] * 300), range(8), randn(8))
    packed, wide = random_experts("nvfp4", 8, 2816, 64, dtype)
    weight_only_experts_triton(packed._replace(uses_gelu=True), 8, rows, routes)
    plain = fused_moe.ExpertWeights(wide.up.to(dtype), wide.down.to(dtype), uses_gelu=True)
    fused_moe.fused_experts_triton(plain, 8, rows, routes)
    expert_gemv.experts_gemv_triton(plain, rows[:4], routed(randn(4, 8), RULE), range(8))


def launch_gemma4(has_fp8):
    dtype, batch = torch.bfloat16, paged_batch([(100, 4)])
    for width in (2816, 5376):
        x, weights = randn(4, width, dtype=dtype), randn(3, width)
        post_norm.add_post_norm_triton(x, x, post_norm.PostNorm(weights[0], 1e-6, next_weights=weights))
        post_norm.add_post_norm_triton(x, x, post_norm.PostNorm(weights[0], 1e-6, randn(1), None, weights[:2]), x)
    for kv_heads, dim, parts in ((8, 256, 2), (2, 512, 1), (2, 512, 0)):
        cache, weight = poisoned_cache(batch, kv_heads, dim, dtype), randn(dim, dtype=dtype)
        narrow = LayerCache(cache.keys.to(FP8), cache.values.to(FP8), None, 0, 0.5, 0.5)
        norms = normed_rope.HeadNorms(weight, weight if parts else None, 1e-6, parts == 1)
        projected = randn(4, (16 + parts * kv_heads) * dim, dtype=dtype)
        for own in (cache, narrow) if has_fp8 else (cache,):
            normed_rope.normed_rope_and_cache_triton(projected, randn(128, dim), norms, own, batch)
    small, clusters = randn(4, 256, dtype=dtype), ints([[0] * 128] * 4).long()
    activation.gelu_gate_triton(small, x[:, :256])
    activation.soft_cap_triton(x, 30.0)
    cluster_logits.cluster_logits_triton(small, randn(512, 256, dtype=dtype), clusters, clusters[:, :32].contiguous())


def launch_fp8_cache():
    def cache_of(heads, *widths):
        return LayerCache(*(randn(128, heads, width).to(FP8) for width in widths), None, 0, 0.5, 0.5)

    dtype, cache = torch.bfloat16, cache_of(8, 128, 128)
    for query_len in (1, 5, None):
        batch = paged_batch([(100, 4)], tiling.gqa_tiling(query_len, 32, 8, 128, dtype, sys.argv[1] == "90", True))
        attend(
            batch, rope.rope_and_cache_triton(randn(4, 6144, dtype=dtype), randn(128, 128), None, cache, batch), cache
        )
    batch, cache = paged_batch([(100, 4)], tiling.mla_tiling(16, 64, 512, dtype)), cache_of(1, 64, 512)
    queries, hidden = randn(4, 16, 64, dtype=dtype), randn(4, 576, dtype=dtype)
    mla.cache_latent_triton(queries, hidden, mla.LatentNorm(hidden[0, :512], 1e-5), randn(128, 64), cache, batch)
    attend(batch, queries, cache, None, 0.1, randn(4, 16, 512, dtype=dtype))
    queries, keys = randn(4, 64, 128, dtype=dtype), randn(4, 128, dtype=dtype)
    index_keys, key_norm = cache_of(1, 128, 128).keys, dsa_indexer.KeyNorm(keys[0], keys[1])
    dsa_indexer.cache_index_triton(queries, keys, key_norm, randn(128, 64), index_keys, batch)
    dsa_indexer.score_positions_triton(queries, keys, index_keys, batch, slice(0, 4), 2048)


def launch_few_rows():
    x, matrix = randn(4, 4096).bfloat16(), randn(64, 4096).bfloat16()
    gemv.gemv_triton(x[:1], matrix, x[0])
    few_rows.is_hopper = lambda _: sys.argv[1] == "90"
    for columns in (16, 64):
        few_rows.few_rows_gemm_triton(x, matrix[:columns], x[0])
    experts = fused_moe.ExpertWeights(randn(8, 1536, 4096).bfloat16(), randn(8, 4096, 768).bfloat16())
    expert_gemv.experts_gemv_triton(experts, x, routed(randn(4, 8), RULE._replace(top_k=4)), range(8))
    shared = expert_gemv.SharedExpert(experts.up[0], experts.down[0], x[:1])
    expert_gemv.experts_gemv_triton(experts, x[:1], routed(randn(1, 8), RULE), range(8), shared)


def launch_weight_only():
    for name, dtype, sizes in [
        ("int4", torch.bfloat16, (1, 4, 16, 64, 300, 2048)),
        ("int4-32-zero-points", torch.float16, (1, 300)),
        *((name, torch.bfloat16, (4, 300)) for name in ("nvfp4", "mxfp4", "fp8")),
    ]:
        matrix = random_codes(name, 256, 8192).packed(dtype)
        for rows in sizes:
            WeightOnlyLinear(matrix, randn(256, dtype=dtype))(randn(rows, 8192, dtype=dtype))
        # The tilings of a wide matrix need the most shared memory.
        for rows in (32, 1024) if name in ("int4", "fp8") else ():
            weight_only_matmul_triton(randn(rows, 8192, dtype=dtype), matrix, None, choose_tiling(rows, 28672))
        experts = random_experts(name, 8, 512, 320, dtype)[0]
        for rows in {sizes[-1], *sizes[2::2]}:
            weight_only_experts_triton(experts, 8, randn(rows, 512, dtype=dtype), routed(randn(rows, 8), RULE))


def launch_fp8():
    fp8_per_token.quantize_tokens_triton(randn(4, 28672).bfloat16(), is_gated=True)
    for groups, rows in ((4, 1), (1, 40), (4, 200)):
        matrices = Fp8Matrix(randn(8, 512, 512).to(FP8), randn(8, groups, 4))
        hidden, one = randn(rows, 512).bfloat16(), Fp8Matrix(matrices.values[0], matrices.scales[0])
        fp8_gemm.fp8_matmul_triton(hidden, one, None, rows != 40)
        fp8_gemm.fp8_matmul_triton(hidden[:1], one, is_invariant=False)
    for rows in (1, 50, 200, 2000):
        experts, quantized = (
            fused_moe.ExpertWeights(matrices, matrices),
            fp8_gemm.quantize_rows_triton(randn(rows, 512)),
        )
        fused_moe_fp8.fused_experts_fp8_triton(experts, 8, torch.bfloat16, quantized, routed(randn(rows, 8), RULE))
    gated = fused_moe.ExpertWeights(matrices, Fp8Matrix(randn(8, 512, 256).to(FP8), randn(8, 2, 4)), uses_gelu=True)
    fused_moe_fp8.fused_experts_fp8_triton(gated, 8, torch.bfloat16, quantized, routed(randn(rows, 8), RULE))


def launch_newer_layers(dtype):
    for query_len in (1, None):
        batch = paged_batch([(5000, 4)], tiling.gqa_tiling(query_len, 16, 2, 256, dtype, sys.argv[1] == "90"))
        attend(batch, randn(4, 16, 256, dtype=dtype), poisoned_cache(batch, 2, 256, dtype))
    queries, keys = randn(4, 64, 128, dtype=dtype), randn(4, 128, dtype=dtype)
    dsa_indexer.cache_index_triton(queries, keys, dsa_indexer.KeyNorm(keys[0], keys[1]), randn(128, 64), keys, batch)
    dsa_top_k.selected_batch(queries, keys, keys, batch, 2048)
    rows = ModelInputs(*[batch.request_indices] * 3)
    asked, planned = state_runs.PlannedRuns(*rows), PlannedRows(*rows, batch.request_indices)
    batch.runs = state_runs.find_runs_triton(rows[0], asked, planned, rows, rows[0])
    batch.has_prompts = True
    for skips, gates in ((None, 64), (randn(32), 32)):
        raw, kept = randn(4, 12288, dtype=dtype), (randn(1, 8, width, dtype=dtype) for width in (8192, 8192 + gates))
        state, taps = LayerState(randn(1, 32, 128, 128), *kept), convolution.ConvWeights(raw[:, :8192], None)
        mixed = convolution.convolve_triton(raw, keys[:, :gates], taps, state, batch)
        scanned = scan.scan_triton(mixed, scan.Recurrence(randn(32), randn(32), skips), state, batch)
    convolution.save_inputs_triton(raw, mixed, state, batch)
    for gates_first, is_silu in ((True, True), (False, False)):
        norm.gated_norm_triton(scanned, raw, randn(8, 512, dtype=dtype), 1e-5, gates_first, is_silu)


def launch_exchange():
    trace, one = DeviceTrace(np.zeros(TRACE_WORDS, np.int64), DEVICE), ints([0])
    trace.enter(0, 1)
    trace.collective(1, 2)
    trace.check_tags(ints([[0] * 9]))
    trace.count_drafts(one, Runs(one, one, one, one), one)
    routes = routing.list_pairs_triton(ints([[0] * 8]), randn(1, 8), range(32, 64))
    form, row = packed_rows.RowFormat(8, 7168, FP8), randn(1, 7168).bfloat16()
    packed = packed_rows.PackedRows(ints([[0] * form.row_words]), form)
    packed_rows.pack_rows_triton(trace.tag, Fp8Matrix(row.to(FP8), randn(56, 1)), routes, range(1), packed)
    barrier.barrier_triton(one.long(), barrier.Signals((one.long(),) * 8, one), 0)
    routed_reads.read_rows_triton(packed.words, (packed.words,) * 8, range(32), packed)
    routed_reads.sum_replies_triton(row, (row,) * 8, packed.topk_ids, tuple(range(n, n + 1) for n in range(8)))
    all_reduce.publish_triton(row, row, one.long())
    all_reduce.sum_published_triton(row, (row,) * 8, one.long())


def launch_sampling(dtype):
    for mode in ("raw_logprobs", "processed_logits"):
        verifying = Verifying([make_new_request(0, [1], logprobs=LogprobsRequest(1))], 151_936, mode=mode)
        logits = randn(2, 151_936, dtype=dtype)
        verifying.step(logits, [[1]], draft_logits=DraftLogits(logits[None], ints([[-1, -1]])))
    request_indices, one = RequestState(1, 8, 128, logits.device, 4), ints([0])
    for rows in (1, 9):
        sample_tokens_triton(randn(rows, 151_936, dtype=dtype), verifying._sampler.state, one, is_draft=True)
    bounds, rest = head_rows.HeadBounds(16, 128, 1), (request_indices.progress, ModelInputs(one, one, one))
    head_rows.prepare_extend_triton(
        request_indices.block_table, bounds, head_rows.ExtendRows(*[one] * 4, one.long()), *rest
    )
    for sampled in (None, one):
        head_rows.advance_drafts_triton(
            request_indices.block_table, bounds, sampled, head_rows.DraftingRows(one, one, one), *rest
        )


def launch_block_drafting():
    dtype, one = torch.bfloat16, ints([0])
    batch = paged_batch([(200, 7)], tiling.gqa_tiling(7, 32, 8, 128, dtype, sys.argv[1] == "90"))
    batch.window_ends = batch.positions
    attend(batch, randn(7, 32, 128, dtype=dtype), poisoned_cache(batch, 8, 128, dtype), 128)
    rows, state = randn(8, 4096, dtype=dtype), RequestState(1, 8, 128, DEVICE, 7)
    convolve_blocks_triton(rows, rows[:2], randn(8, 2, 256, dtype=dtype), 8)
    drafting, out = head_rows.DraftingRows(one, one, one), BlockRows(*[batch.positions] * len(BlockRows._fields))
    prepare_block_triton(state.block_table, head_rows.HeadBounds(16, 128, 1), 5, drafting, state.progress, out)
    for count, picks in ((1, one), (64, None)):
        add_token_bias_triton(randn(count, 4096, dtype=dtype), *[randn(4096, 256, dtype=dtype)] * 2, picks)
    sampling = Verifying([make_new_request(0, [1])], 151_936)._sampler.state
    score_gaps_triton(randn(1, 151_936, dtype=dtype), sampling, one, randn(1))


def main():
    driver.set_active(AbsentGpu(int(sys.argv[1])))
    needs, launch = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        assert not FAULTING_WGMMA.search(kernel.asm["ptx"]), f"{kernel.name} has a TF32 product only 8 wide"
        assert not (write := overwritten_operand(kernel.asm["ptx"])), f"{kernel.name} races a product with `{write}`"
        needs.append((kernel.name, kernel.metadata.shared, spilled_bytes(kernel.asm["cubin"])))

    JITFunction.run = compile_only
    # As in a server. With its hooks, Triton puts every constant into JSON.
    show_compiles(StatusBoard())
    refuse_dropped_loop_variables()
    dispatch.runs_triton = lambda _: True
    pdl.has_pdl = lambda _: int(sys.argv[1]) >= 90
    batch_invariant.shared_bytes = lambda _: int(sys.argv[3]) * 1024
    pdl._nothing[(1,)]()
    for dtype in (torch.bfloat16, torch.float32):
        launch_layers(dtype)
    for name in sorted({"bfloat16", sys.argv[2]}):
        launch_newer_layers(getattr(torch, name))
    # Before Ada, no GPU has FP8.
    if int(sys.argv[1]) > 80:
        launch_fp8()
        launch_fp8_cache()
    launch_gpt_oss()
    launch_gelu_experts()
    launch_gemma4(int(sys.argv[1]) > 80)
    launch_weight_only()
    launch_few_rows()
    launch_exchange()
    launch_block_drafting()
    launch_sampling(getattr(torch, sys.argv[2]))
    print(json.dumps(needs))


if __name__ == "__main__":
    main()
