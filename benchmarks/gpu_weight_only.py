"""Times each weight-only kernel under several tilings, beside bfloat16, and checks its result. Weights are random.

Dense layers have Llama-3.1-8B's shapes, and experts Qwen3-30B-A3B's.
Without a GPU, set TRITON_INTERPRET=1: that tries the script on tiny shapes, and its times mean nothing.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from gpu_floors import LAYER_MATRICES, replay_s

from outrider.kernels.linear.fp8_matrix import Fp8Matrix
from outrider.kernels.linear.layer import Linear
from outrider.kernels.linear.matrix import stack_experts
from outrider.kernels.linear.weight_only import gemm
from outrider.kernels.linear.weight_only.few_rows import MAX_ROWS, FewRowsTiling, few_rows_triton
from outrider.kernels.linear.weight_only.gemm import Tiling
from outrider.kernels.linear.weight_only.gemv import GemvTiling, int4_gemv_triton
from outrider.kernels.linear.weight_only.layer import WeightOnlyLinear
from outrider.kernels.linear.weight_only.matrix import Codes, WeightOnlyMatrix
from outrider.kernels.moe import fused_moe_weight_only as experts
from outrider.kernels.moe.fused_moe import ExpertWeights, fused_experts_triton
from outrider.kernels.moe.routing import RoutingRule, route_torch
from outrider.models.weights.quantization import Scheme
from outrider.models.weights.rounding import round_shard

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
SCHEMES = {
    "int4": Scheme("int4", (1, 128)),
    "int4-32": Scheme("int4", (1, 32)),
    "nvfp4": Scheme("nvfp4", (1, 16)),
    "mxfp4": Scheme("mxfp4", (1, 32)),
    "fp8": Scheme("fp8", (128, 128)),
}
GEMV_TILINGS = [GemvTiling(4, 4), GemvTiling(8, 4), GemvTiling(8, 2)]
FEW_ROWS_TILINGS = [FewRowsTiling(16, 4, 2), FewRowsTiling(32, 4, 2)]
# By rows.
GEMM_TILINGS = {
    16: [Tiling(16, 64, 4, 5)],
    64: [Tiling(64, 128, 8, 4)],
    2048 if ON_GPU else 130: [Tiling(256, 128, 8, 3), Tiling(128, 64, 4, 3)],
}
EXPERT_TILINGS = [Tiling(16, 64, 4, 6), Tiling(32, 128, 8, 3), Tiling(128, 64, 4, 3)]
# Copies of a matrix take turns, so that none is read from the L2 cache.
CYCLED_BYTES = 200 * 2**20 if ON_GPU else 1


class Trial(NamedTuple):
    label: str
    run: Callable[[Any], torch.Tensor]
    weights: list[Any]
    expected: torch.Tensor


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE)


def random_matrix(scheme: Scheme, outputs: int, inputs: int) -> WeightOnlyMatrix:
    shard = round_shard(randn(outputs, inputs) * inputs**-0.5, scheme, range(outputs), range(inputs))
    codes = Codes.of_fp8(shard) if isinstance(shard, Fp8Matrix) else shard
    return codes.packed(DTYPE)


def dense_kernels(matrix: WeightOnlyMatrix, rows: int) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    yield "in use", lambda x, own, bias: WeightOnlyLinear(own, bias)(x)
    if rows == 1 and matrix.format.encoding == "int4":
        yield from ((f"gemv {tuple(each)}", partial(int4_gemv_triton, tiling=each)) for each in GEMV_TILINGS)
    if rows <= MAX_ROWS:
        yield from ((f"few rows {tuple(each)}", partial(few_rows_triton, tiling=each)) for each in FEW_ROWS_TILINGS)
    for tiling in GEMM_TILINGS.get(rows, ()):
        splits = gemm.count_splits(rows, matrix, tiling)
        yield (
            f"gemm {tuple(tiling)}, {splits} splits",
            partial(gemm.weight_only_matmul_triton, tiling=tiling, splits=splits),
        )


def dense_trials(scheme: Scheme, outputs: int, inputs: int) -> Iterator[Trial]:
    matrix = random_matrix(scheme, outputs, inputs)
    wide = matrix.dequantized(DTYPE)
    count = -(-CYCLED_BYTES // matrix.words.nbytes)
    copies = [matrix.with_tensors(map(torch.clone, matrix.tensors)) for _ in range(count)]
    layers = [Linear(wide.clone()) for _ in range(-(-CYCLED_BYTES // wide.nbytes))]
    for rows in (1, 4, *GEMM_TILINGS):
        x, label = randn(rows, inputs).to(DTYPE), f"{outputs} x {inputs}, {rows} rows"
        expected = x.float() @ wide.float().T
        yield Trial(f"{label}: 16 bits", lambda layer, x=x: layer(x), layers, expected)
        for name, kernel in dense_kernels(matrix, rows):
            yield Trial(f"{label}: {name}", partial(kernel, x, bias=None), copies, expected)


def expert_trials(scheme: Scheme) -> Iterator[Trial]:
    count, top_k, hidden, width = (128, 8, 2048, 768) if ON_GPU else (4, 2, 128, 128)
    shapes = [(2 * width, hidden), (hidden, width)]
    stacks = [stack_experts((random_matrix(scheme, *each) for _ in range(count)), count, DTYPE) for each in shapes]
    packed, wide = ExpertWeights(*stacks), ExpertWeights(*(each.dequantized(DTYPE) for each in stacks))
    for rows in (1, 64, 2048) if ON_GPU else (1, 64):
        x, label = randn(rows, hidden).to(DTYPE), f"experts, {rows} rows"
        is_live, rule = torch.ones(rows, dtype=torch.int32, device=DEVICE), RoutingRule(top_k, False, 1, 1, True, 1.0)
        # Several routings take turns, for the same reason as a dense matrix's copies.
        routings = [
            route_torch(randn(rows, count), None, rule, is_live, range(count)) for _ in range(8 if ON_GPU else 1)
        ]
        plain = partial(fused_experts_triton, wide, count, x)
        yield Trial(f"{label}: 16 bits", plain, routings, expected := plain(routings[0]).float())
        for tiling in (None, *EXPERT_TILINGS):
            kernel = partial(experts.weight_only_experts_triton, packed, count, x, tiling=tiling)
            yield Trial(f"{label}: {tuple(tiling) if tiling else 'in use'}", kernel, routings, expected)


def error_share(trial: Trial) -> float:
    return float((trial.run(trial.weights[0]) - trial.expected).norm() / trial.expected.norm())


def seconds_each(trial: Trial) -> float:
    if ON_GPU:
        return replay_s(lambda: [trial.run(each) for each in trial.weights]) / len(trial.weights)
    start = time.perf_counter()
    trial.run(trial.weights[0])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="int4", choices=SCHEMES)
    scheme = SCHEMES[parser.parse_args().format]
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter")
    trials = [each for shape in (LAYER_MATRICES if ON_GPU else [(64, 1024)]) for each in dense_trials(scheme, *shape)]
    trials += expert_trials(scheme)
    # A first call compiles, which takes most of the time and runs in parallel. The interpreter is not thread-safe.
    with ThreadPoolExecutor(12 if ON_GPU else 1) as threads:
        errors = list(threads.map(error_share, trials))
    for trial, error in zip(trials, errors, strict=True):
        verdict = "" if error < 0.02 else "  WRONG"
        print(f"{trial.label:64}{seconds_each(trial) * 1e6:10.1f} us   error {error:.4f}{verdict}", flush=True)


if __name__ == "__main__":
    main()
