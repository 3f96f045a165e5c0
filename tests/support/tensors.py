"""Kernel inputs. Triton runs compiled on a GPU, and otherwise in its interpreter."""

import math
from dataclasses import replace

import torch

from outrider.kernels.attention.backends.torch_sdpa import TorchAttention
from outrider.kernels.attention.backends.triton_paged import TritonAttention
from outrider.kernels.attention.metadata import AttentionMetadata, LayerCache
from outrider.kernels.attention.tiling import Tiles, Tiling
from outrider.kernels.moe.pair_sums import ExpertOutputs, sum_pairs_torch
from outrider.kernels.moe.routing import route_torch
from outrider.kernels.sampling.state import PLAIN, Filters, LogitRows, Processors, SamplingState

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
ONE_ROW = Tiling(1)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[actual.dtype], rtol=TOLERANCE[actual.dtype])


def routed(logits, rule, bias=None, local=None, route=route_torch):
    """With every row live, and by default every expert local."""
    return route(logits, bias, rule, ints([1] * len(logits)), range(logits.shape[1]) if local is None else local)


def summed(pairs, routing, local=None, sum_pairs=sum_pairs_torch):
    outputs = ExpertOutputs(pairs, routing.topk_ids, local or range(len(routing.counts)))
    return sum_pairs(torch.full_like(pairs[:, 0], torch.nan, memory_format=torch.contiguous_format), outputs)


def paged_batch(runs, tiling=ONE_ROW, block_size=16):
    """`runs` holds (cached, new) token counts. Blocks are shuffled, and the last tile is padding."""
    width = max(-(-sum(run) // block_size) for run in runs)
    table = torch.randperm(len(runs) * width, generator=torch.Generator().manual_seed(0)).view(len(runs), width)
    request_indices, positions, starts, lengths = [], [], [], []
    for request_index, (cached, new) in enumerate(runs):
        for offset in range(0, new, tiling.tile_rows):
            starts.append(len(request_indices) + offset)
            lengths.append(min(tiling.tile_rows, new - offset))
        request_indices += [request_index] * new
        positions += range(cached, cached + new)
    slot_mapping = [
        int(table[s, p // block_size]) * block_size + p % block_size
        for s, p in zip(request_indices, positions, strict=True)
    ]
    backend = TritonAttention([Tiles(ints([*starts, 0]), ints([*lengths, 0]), tiling)])
    fields = map(ints, (request_indices, positions, slot_mapping, table.tolist()))
    return AttentionMetadata(*fields, block_size, backend, tiling.is_invariant)


def with_twin(batch):
    """The same batch, with torch's attention."""
    return replace(batch, backend=TorchAttention(batch.backend._parts))


def attend(batch, queries, cache, *rest):
    return batch.backend.attend(queries, cache, batch, *rest)


def attend_in_float32(batch, queries, cache, *rest):
    wide = LayerCache(cache.keys.float(), cache.values.float())
    return attend(with_twin(batch), queries.float(), wide, *rest).to(queries.dtype)


def poisoned_cache(batch, kv_heads, head_dim, dtype):
    shape = (2, batch.block_table.numel() * batch.block_size, kv_heads, head_dim)
    return LayerCache(*torch.full(shape, torch.nan, dtype=dtype, device=DEVICE))


def plain_state(settings):
    """Row i has request index i, position i and no processors."""

    def column(name, default, dtype):
        return torch.tensor([each.get(name, default) for each in settings], dtype=dtype, device=DEVICE)

    log_min_p = [math.log(each["min_p"]) if "min_p" in each else -math.inf for each in settings]
    filters = Filters(
        column("seed", 0, torch.int64),
        column("temperature", 1.0, torch.float32),
        torch.tensor(log_min_p, device=DEVICE),
        column("top_k", 0, torch.int32),
        column("top_p", 1.0, torch.float32),
    )
    zeros, indices = ints([0] * len(settings)), ints(range(len(settings)))
    rows = LogitRows(zeros + PLAIN.value, indices, indices, zeros - 1, zeros, zeros.byte(), zeros - 1, zeros)
    processors = Processors(*(zeros + 1.0 if "penalty" in name else zeros for name in Processors._fields))
    return SamplingState(filters, processors._replace(biases=zeros.float()), zeros, zeros, rows)


def filled_cache(batch, runs, head_dim, dtype, kv_heads=2, value_dim=None):
    """Every KV slot that no request has written holds NaN."""
    cache = LayerCache(*(poisoned_cache(batch, kv_heads, dim, dtype).keys for dim in (head_dim, value_dim or head_dim)))
    for request_index, run in enumerate(runs):
        slots = batch.slots_of(request_index, torch.arange(sum(run), device=DEVICE))
        for number, part in enumerate(cache[:2]):
            part[slots] = randn(sum(run), *part.shape[1:], dtype=dtype, seed=2 * request_index + number)
    return cache
