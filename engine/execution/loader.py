"""Loads a model into a `ModelRunner`, warms it up, and measures the memory that it takes."""

from typing import NamedTuple

import torch

from ...kernels.linear import fp8_gemm
from ...models.decoder import Decoder, load_decoder, open_weights, weight_shapes
from ...models.errors import StartupError, first_line
from ...models.parallel.sharding import Shard
from ...models.parallel.state import ParallelState
from ..config.engine_config import EngineConfig, ModelSource
from ..logs import gib
from ..role import MemoryFootprint
from .batch.inputs import RequestInput
from .batch.shapes import query_len_choices
from .memory import free_and_total_bytes, memory_name
from .model_runner import ModelRunner, explaining_oom, start_stage
from .sizes import ModelSizes, check_fit, size_model, staging_bytes
from .timing import MeasuredTimes, measure_times

# A chunk that is too short for cuDNN, and too long to count as decode.
_SHORT_ROWS = 100


class LoadedModel(NamedTuple):
    runner: ModelRunner
    footprint: MemoryFootprint
    times: MeasuredTimes | None  # only for an adaptive depth


@explaining_oom()
def load_model(
    config: EngineConfig, source: ModelSource, parallel: ParallelState, query_len: int, is_target: bool
) -> LoadedModel:
    """`query_len` is the most rows of a decoding request. The KV cache is allocated later, once its size is known."""
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    on_gpu = device.type == "cuda"
    sizes = size_model(config, source.spec, parallel.shard, query_len, fp8_gemm.has_fp8_gemm(device, dtype))
    if on_gpu:
        torch.cuda.empty_cache()
    check_fit(config, sizes, free_and_total_bytes(device)[0])
    used_before_bytes = torch.cuda.memory_reserved() if on_gpu else 0

    model = _load_weights(config, source, parallel, is_target, sizes.weight_bytes)
    runner = ModelRunner(config, source, model, query_len, is_target)
    if runner.proposer:
        _try_head(runner)
    times = None
    if config.adapts_depth and parallel.is_leader and parallel.shard.is_last_stage:
        start_stage(parallel, is_target, "Warming up the {}, and timing its passes")
        times = measure_times(runner, config, source, query_len, _head_share(config, sizes, parallel.shard))
        runner.free_cache()
    used_bytes, graph_bytes = sizes.weight_bytes + sizes.state_bytes, 0
    if on_gpu:
        start_stage(parallel, is_target, "Warming up the {}'s kernels")
        graph_bytes = _graph_pool_bytes(runner, config)
        _warm_up(runner, config, query_len)
        # The allocator keeps what the largest step needed, so the free memory below excludes it.
        used_bytes = torch.cuda.memory_reserved() - used_before_bytes
    footprint = MemoryFootprint(used_bytes, sizes.block_bytes, *free_and_total_bytes(device), memory_name(device))
    return LoadedModel(runner, footprint.with_more(graph_bytes + staging_bytes(config, parallel.shard)), times)


def _head_share(config: EngineConfig, sizes: ModelSizes, shard: Shard) -> float:
    """The KV that a head reads for each position of a long context, relative to the target."""
    if not config.head:
        return 0
    head, target = config.head.spec, shard.stage_spec(config.target.spec)
    own, theirs = (sum(not each.window for each in spec.sublayers("attention")) for spec in (head.blocks, target))
    if not head.has_cache:
        return own / theirs
    return sizes.head_block_bytes / sizes.own_block_bytes * own / max(1, len(head.blocks.sublayers("attention")))


def _graph_pool_bytes(runner: ModelRunner, config: EngineConfig) -> int:
    """The memory that the CUDA graphs will share, measured on the largest ones."""
    drafting = [size for size in config.graph_sizes if config.head and size <= config.padded_size(config.max_requests)]
    runner.allocate(1, sorted({*config.graph_sizes[-1:], *config.decode_graph_sizes[-1:], *drafting[-1:]}))
    with_graphs_bytes = torch.cuda.memory_reserved()
    runner.drop_graphs()
    torch.cuda.empty_cache()
    return with_graphs_bytes - torch.cuda.memory_reserved() if config.graph_sizes else 0


def _load_weights(
    config: EngineConfig, source: ModelSource, parallel: ParallelState, is_target: bool, size_bytes: int
) -> Decoder:
    weights = open_weights(
        source.spec, source.folder, getattr(torch, config.dtype), torch.device(config.device), parallel
    )
    num_tensors, heartbeat = len(weight_shapes(source.spec, parallel.shard)), parallel.heartbeat
    stage = start_stage(
        parallel, is_target, f"Loading the {{}}'s weights ({gib(size_bytes)} on each rank)", num_tensors
    )

    def count_tensor() -> None:
        heartbeat()
        stage.advance()

    parallel.heartbeat = count_tensor
    model = load_decoder(source.spec, weights, source.max_len)
    parallel.heartbeat = heartbeat
    return model


def _dummy_input(runner: ModelRunner, num_rows: int, num_logits: int) -> RequestInput:
    return RequestInput(runner.request_state.padding_index, start=0, token_ids=[0] * num_rows, num_logits=num_logits)


def _try_head(runner: ModelRunner) -> None:
    """A plug-in's mistakes should stop the start, and not the first request."""
    try:
        runner.launch([_dummy_input(runner, 1, 1)._replace(next_drafts=2)])
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise StartupError(f"the draft head failed its first pass: {first_line(error)}") from error


def _warm_up(runner: ModelRunner, config: EngineConfig, query_len: int) -> None:
    """Runs the largest step and each kernel variant on dummy batches, so that no request waits for a compile."""
    rows = config.max_batch_rows
    runner.launch([_dummy_input(runner, rows, 1)._replace(logprob_token_ids=[0] * rows)])
    longest = min(rows, config.max_model_len)
    runner.launch([_dummy_input(runner, longest, 1)] * (rows // longest))
    for start, count in runner.attention.warm_up_chunks():
        runner.launch([_dummy_input(runner, count, 1)._replace(start=start)])
    short = [_dummy_input(runner, _SHORT_ROWS, 0)] * ((rows - 1) // _SHORT_ROWS)
    runner.launch([_dummy_input(runner, 1, 1), *short])
    max_logit_rows = min(rows, config.max_requests * query_len)
    for length in query_len_choices(query_len):
        if length <= max_logit_rows:
            for num_requests in (max_logit_rows // length, 1):
                runner.launch([_dummy_input(runner, length, length)] * num_requests).sampled_ids()
    inputs = [_dummy_input(runner, 1, 1)._replace(next_drafts=1)] * config.max_requests
    for run_pass in runner.draft_passes(inputs, config.num_draft_passes(config.num_speculative_tokens)):
        run_pass()
