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

from outrider.engine.execution.slots import SlotState
from outrider.engine.messages import Scoring
from outrider.kernels import (
    activation,
    attention,
    convolution,
    dispatch,
    experts,
    fp8,
    fp8_experts,
    head_rows,
    indexer,
    latent,
    norm,
    ordered,
    rope,
    routing,
    scan,
    selection,
    state_runs,
)
from outrider.kernels.device_trace import DeviceTrace
from outrider.kernels.fp8_matrix import FP8, Fp8Matrix
from outrider.kernels.paged import LayerCache, LayerState, Tiling
from outrider.kernels.progress import LocatedRows, PlannedRows, Runs
from outrider.kernels.ratio import DraftLogits
from outrider.kernels.trace import TRACE_WORDS
from tests.support.tensors import DEVICE, ints, paged_batch, poisoned_cache, randn
from tests.support.verifying import Verifying, make_join

# On Hopper, Triton's code for it can read beyond shared memory.
FAULTING_PRODUCT = re.compile(r"wgmma\S+m64n8k8\.f32\.tf32")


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
    activation.silu_mul_triton(hidden)
    for run_rows, window, head_norm in [(5, None, None), (None, 4096, rope.HeadNorm(hidden[0], hidden[1], 1e-6))]:
        batch = paged_batch([(100, 4)], attention.choose_tiling(4, run_rows, 4, 8, dtype))
        cache = poisoned_cache(batch, 8, 128, dtype)
        queries = rope.rope_and_cache_triton(randn(4, 6144, dtype=dtype), randn(128, 128), head_norm, cache, batch)
        attention.paged_attention_triton(queries, cache, batch, window)
    for num_splits in (1, 16):
        batch.tiling = attention.made_invariant(Tiling(0, num_splits), attention.invariant_tile_rows(4, dtype))
        attention.paged_attention_triton(queries, cache, batch, None)
    for rows in (4, 300):
        ordered.ordered_product_triton(randn(rows, 1, 512, dtype=dtype), randn(1, 512, 512, dtype=dtype))
    batch = paged_batch([(100, 4)], attention.choose_latent_tiling(4, 128, dtype))
    batch.first_position = 1
    cache = LayerCache(randn(128, 1, 64, dtype=dtype), randn(128, 1, 512, dtype=dtype))
    queries = randn(4, 128, 64, dtype=dtype)
    latent.cache_latent_triton(queries, hidden, latent.LatentNorm(hidden[0, :512], 1e-5), randn(128, 64), cache, batch)
    for num_splits in (32, 1):
        batch.tiling = batch.tiling._replace(num_splits=num_splits)
        attention.paged_attention_triton(queries, cache, batch, None, 0.1, randn(4, 128, 512, dtype=dtype))
    weights = experts.ExpertWeights(randn(8, 512, 512, dtype=dtype), randn(8, 512, 256, dtype=dtype))
    for rows in (1, 32, 256):
        routes = routing.route_triton(randn(rows, 8), randn(8), routing.RoutingRule(2, True, 4, 2, True, 2.5))
        experts.mix_experts_triton(weights, randn(rows, 512, dtype=dtype), routes)


def launch_fp8():
    for groups, rows in ((4, 1), (1, 40), (4, 200)):
        matrices = Fp8Matrix(randn(8, 512, 512).to(FP8), randn(8, groups, 4))
        hidden, one = randn(rows, 512).bfloat16(), Fp8Matrix(matrices.values[0], matrices.scales[0])
        fp8.fp8_product_triton(hidden, one, None, rows == 40)
        if rows in (1, 200):
            routes = routing.route_triton(randn(rows, 8), randn(8), routing.RoutingRule(2, True, 4, 2, True, 2.5))
            fp8_experts.mix_fp8_experts_triton(experts.ExpertWeights(matrices, matrices), hidden, routes)


def launch_newer_layers(dtype):
    batch = paged_batch([(5000, 4)], attention.choose_tiling(4, None, 8, 2, dtype))
    attention.paged_attention_triton(randn(4, 16, 256, dtype=dtype), poisoned_cache(batch, 2, 256, dtype), batch, None)
    queries, keys = randn(4, 64, 128, dtype=dtype), randn(4, 128, dtype=dtype)
    indexer.cache_index_triton(queries, keys, indexer.KeyNorm(keys[0], keys[1]), randn(128, 64), keys, batch)
    selection.selected_batch(queries, keys, keys, batch, 2048)
    rows = LocatedRows(*[batch.slots] * 3)
    batch.runs = state_runs.find_runs_triton(
        batch.slots, batch.slots, PlannedRows(*rows, batch.slots), rows, rows[0], 5
    )
    batch.has_prompts = True
    for skips, gates in ((None, 64), (randn(32), 32)):
        raw, kept = randn(4, 12288, dtype=dtype), (randn(1, 8, width, dtype=dtype) for width in (8192, 8192 + gates))
        state, taps = LayerState(randn(1, 32, 128, 128), *kept), convolution.Filter(raw[:, :8192], None)
        mixed = convolution.convolve_triton(raw, keys[:, :gates], taps, state, batch)
        scanned = scan.scan_triton(mixed, scan.Recurrence(randn(32), randn(32), skips), state, batch)
    convolution.keep_lines_triton(raw, mixed, state, batch)
    for gates_first, is_silu in ((True, True), (False, False)):
        norm.gated_norm_triton(scanned, raw, randn(8, 512, dtype=dtype), 1e-5, gates_first, is_silu)


def launch_exchange():
    trace, one = DeviceTrace(np.zeros(TRACE_WORDS, np.int64), DEVICE), ints([0])
    trace.enter(0, 1)
    trace.collective(1, 2)
    trace.check_tags(ints([[0] * 9]))
    trace.count_drafts(one, Runs(one, one, one, one), one)
    routing.list_pairs_triton(ints([[0] * 8]), randn(1, 8), 32, 32)


def launch_sampling(dtype):
    for mode in ("raw_logprobs", "processed_logits"):
        verifying = Verifying([make_join(0, [1], scoring=Scoring(1))], 151_936, mode=mode)
        logits = randn(2, 151_936, dtype=dtype)
        verifying.step(logits, [[1]], draft_logits=DraftLogits(logits[None], ints([[-1, -1]])))
    slots, one = SlotState(1, 8, 128, logits.device, 4), ints([0])
    bounds, rest = head_rows.HeadBounds(16, 128, 1), (slots.progress, LocatedRows(one, one, one))
    head_rows.follow_rows_triton(slots.block_table, bounds, head_rows.FollowedRows(*[one] * 4, one.long()), *rest)
    for drawn in (None, one):
        head_rows.advance_drafts_triton(slots.block_table, bounds, drawn, head_rows.DraftingRows(one, one, one), *rest)


def main():
    driver.set_active(AbsentGpu(int(sys.argv[1])))
    needs, launch = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        assert not FAULTING_PRODUCT.search(kernel.asm["ptx"]), f"{kernel.name} has a TF32 product only 8 wide"
        needs.append((kernel.name, kernel.metadata.shared, spilled_bytes(kernel.asm["cubin"])))

    JITFunction.run = compile_only
    refuse_dropped_loop_variables()
    dispatch.runs_triton = lambda _: True
    attention.is_hopper = lambda _: sys.argv[1] == "90"
    for dtype in (torch.bfloat16, torch.float32):
        launch_layers(dtype)
    for name in sorted({"bfloat16", sys.argv[2]}):
        launch_newer_layers(getattr(torch, name))
    # Before Ada, no GPU has FP8.
    if int(sys.argv[1]) > 80:
        launch_fp8()
    launch_exchange()
    launch_sampling(getattr(torch, sys.argv[2]))
    print(json.dumps(needs))


if __name__ == "__main__":
    main()
