"""What the parts of a step of the Llama-3.1-8B shape take by themselves, on the GPU at hand."""

from collections.abc import Callable
from functools import partial

import torch

from outrider.kernels.attention.backends.triton_paged import TritonAttention
from outrider.kernels.attention.metadata import AttentionMetadata, LayerCache
from outrider.kernels.attention.tiling import Tiles, gqa_tiling
from outrider.kernels.dispatch import is_hopper

LAYERS, HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 32, 8, 128, 16
LAYER_MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LOGITS_MATRIX = (128_256, 4096)
randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def replay_s(work: Callable[[], object]) -> float:
    """The median of several replays of a graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = []
    for _ in range(10):
        graph.replay()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return sorted(map(torch.cuda.Event.elapsed_time, events, events[1:]))[4] / 1000


def read_bytes_per_s() -> float:
    block = randn(2**31)
    return block.nbytes / replay_s(block.view(torch.float32).sum)


class Floors:
    def __init__(self) -> None:
        self._matrices = [randn(shape) for shape in [*LAYER_MATRICES * LAYERS, LOGITS_MATRIX]]
        self.bytes_per_s = read_bytes_per_s()

    def gemms_s(self, rows: int) -> float:
        inputs = {width: randn(rows, width) for _, width in LAYER_MATRICES}
        return replay_s(lambda: [inputs[matrix.shape[1]] @ matrix.T for matrix in self._matrices])

    def cache_s(self, num_tokens: int) -> float:
        return num_tokens * LAYERS * 2 * KV_HEADS * HEAD_DIM * 2 / self.bytes_per_s


def prefill_flops(num_tokens: int) -> float:
    """Only the half of the scores that a causal mask leaves is counted."""
    products = 2 * num_tokens * sum(rows * width for rows, width in LAYER_MATRICES)
    return LAYERS * (products + 2 * num_tokens**2 * HEADS * HEAD_DIM)


def attention_s(context: int) -> float:
    """Of all layers, for one row, over shuffled blocks."""
    ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
    table = torch.randperm(context // BLOCK_SIZE, device="cuda").int()[None]
    tiling = gqa_tiling(1, HEADS, KV_HEADS, HEAD_DIM, torch.bfloat16, is_hopper(table.device))
    backend = TritonAttention([Tiles(ints([0]), ints([1]), tiling)])
    batch = AttentionMetadata(ints([0]), ints([context - 1]), ints([0]), table, BLOCK_SIZE, backend)
    caches = [LayerCache(*randn(2, context, KV_HEADS, HEAD_DIM)) for _ in range(LAYERS)]
    queries = randn(1, HEADS, HEAD_DIM)
    return replay_s(lambda: [batch.backend.attend(queries, cache, batch) for cache in caches])
