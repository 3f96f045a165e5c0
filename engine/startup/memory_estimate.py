"""Estimates from the config alone the memory footprints that a start would measure."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...kernels.attention.kv_slots import has_fp8_cache
from ...kernels.linear import fp8_gemm
from ...kernels.linear.weight_only import many_rows
from ...models.cache import cache_bytes
from ...models.parallel.exchange import MAX_EXCHANGED_ROWS
from ...models.parallel.sharding import UNSHARDED, Shard
from ...models.parallel.symmetric import SymmetricExchange
from ...models.spec import ModelSpec
from ..config.engine_config import DRAFT_QUERY_LEN, EngineConfig, ModelSource
from ..execution.collectives.process_groups import widest_row
from ..execution.memory import free_and_total_bytes
from ..execution.sizes import ModelSizes, check_fit, size_model, staging_bytes
from ..role import MemoryFootprint
from ..training.sizes import trainer_bytes
from .kv_cache_size import affordable_blocks, longest_fit, size_kv_cache

# The indexer scores this many positions at once, in float32.
_INDEXER_BYTES = 4 * 2**26
_PROMPT_LOGIT_ROWS = 256
# cuBLAS's workspaces, and blocks that torch's allocator cannot reuse.
_OVERHEAD_BYTES = 256 * 2**20
# NCCL's buffers grow with the GPUs that it reaches over NVLink, to about 2.6 GiB for a group of eight.
_NCCL_BYTES_PER_PEER, _NVLINK_PEERS = 2**30 // 3, 8


class Hardware(NamedTuple):
    device: str
    total_bytes: int
    free_bytes: int
    has_fp8_gemm: bool = False  # with 16-bit activations
    has_fp8_cache: bool = True

    @classmethod
    def hopper(cls, size_bytes: int) -> "Hardware":
        return cls("cuda", size_bytes, size_bytes, True)

    @classmethod
    def here(cls, name: str) -> "Hardware":
        """A GPU is assumed to be empty, since asking for its free memory would create a CUDA context."""
        device = torch.device(name)
        if name == "cuda":
            free_bytes = total_bytes = torch.cuda.get_device_properties(device).total_memory
        else:
            free_bytes, total_bytes = free_and_total_bytes(device)
        return cls(name, total_bytes, free_bytes, fp8_gemm.has_fp8_gemm(device, torch.bfloat16), has_fp8_cache(device))


class ModelMemory(NamedTuple):
    """One model's memory on one device."""

    sizes: ModelSizes
    # Both are estimates, and 0 on a CPU.
    working_bytes: int  # activations, of eager steps and of CUDA graphs
    collective_bytes: int = 0

    @property
    def fixed_bytes(self) -> int:
        return self.sizes.weight_bytes + self.sizes.state_bytes + self.working_bytes + self.collective_bytes


class MemoryEstimate:
    def __init__(self, config: EngineConfig, hardware: Hardware) -> None:
        self._config, self._hardware = config, hardware
        self._keeps_fp8 = hardware.has_fp8_gemm and getattr(torch, config.dtype).itemsize == 2
        layout, experts = config.layout, config.target.spec.experts
        # When the experts do not divide evenly, the last rank has the most.
        is_uneven = experts is not None and experts.count % layout.ep_size > 0
        shard = layout.shard(layout.actor_id_of(layout.num_ranks - 1 if is_uneven else 0))
        collective_bytes = _collective_bytes(config) if config.device == "cuda" else 0
        shards = (shard._replace(pp_rank=stage) for stage in range(layout.pp_size))
        stages = (self._load(config.target, each, config.num_speculative_tokens + 1) for each in shards)
        self._stages = [each._replace(collective_bytes=collective_bytes) for each in stages]
        self.draft = self._load(config.draft, UNSHARDED, DRAFT_QUERY_LEN) if config.draft else None
        self.trainer = None
        if config.training and not config.training.options.dedicated_gpu:
            self.trainer = ModelMemory(ModelSizes(0, 0, 0, 0), trainer_bytes(config))

    def _load(self, source: ModelSource, shard: Shard, query_len: int) -> ModelMemory:
        sizes = size_model(self._config, source.spec, shard, query_len, self._keeps_fp8)
        if self._config.device != "cuda":
            return ModelMemory(sizes, 0)
        dequantized = _dequantized_bytes(self._config, source.spec, self._keeps_fp8)
        return ModelMemory(
            sizes, _working_bytes(self._config, source, shard) + dequantized + staging_bytes(self._config, shard)
        )

    def _by_device(self) -> list[list[ModelMemory]]:
        """A GPU holds one rank, and on the last stage perhaps a draft model or trainer. A CPU holds all."""
        layout, beside = self._config.layout, [self.trainer] if self.trainer else []
        if self._config.device == "cpu":
            drafts = [self.draft] * layout.dp_size if self.draft else []
            return [self._stages[::-1] * (layout.tp_size * layout.dp_size) + drafts + beside]
        *earlier, last = self._stages
        return [[last, *filter(None, [self.draft]), *beside], *([each] for each in earlier)]

    def fullest(self) -> list[ModelMemory]:
        """The loads on the device with room for the fewest KV blocks. The first is a rank."""

        def room(loads: list[ModelMemory]) -> tuple[int, int]:
            return affordable_blocks(self._config, self._footprints(loads)), -sum(each.fixed_bytes for each in loads)

        return min(self._by_device(), key=room)

    @property
    def rank(self) -> ModelMemory:
        return self.fullest()[0]

    def footprints(self) -> list[MemoryFootprint]:
        """Those on the fullest device."""
        check_fit(self._config, _together([each.sizes for each in self.fullest()]), self._hardware.free_bytes)
        return self._footprints(self.fullest())

    def _footprints(self, loads: list[ModelMemory]) -> list[MemoryFootprint]:
        free_bytes, total_bytes = self._hardware.free_bytes, self._hardware.total_bytes
        free_bytes -= sum(each.fixed_bytes for each in loads)
        return [
            MemoryFootprint(each.fixed_bytes, each.sizes.block_bytes, free_bytes, total_bytes, "") for each in loads
        ]

    def num_blocks(self) -> int:
        return size_kv_cache(self._config, self.footprints())

    def longest_fit(self) -> int:
        return longest_fit(self._config, self.footprints())


def _together(sizes: Sequence[ModelSizes]) -> ModelSizes:
    return ModelSizes._make(map(sum, zip(*sizes, strict=True)))


def _collective_bytes(config: EngineConfig) -> int:
    layout = config.layout
    group_sizes = [size for size in (layout.tp_size, layout.ep_size if layout.is_dp_ep else 1) if size > 1]
    group_sizes += [2] * min(2, layout.pp_size - 1)
    size_bytes = _NCCL_BYTES_PER_PEER * sum(min(size, _NVLINK_PEERS) for size in group_sizes)
    if layout.is_dp_ep and config.options.all2all_backend == "symm_mem":
        size_bytes += SymmetricExchange.size_bytes(layout.ep_size, widest_row(config))
    return size_bytes


def _working_bytes(config: EngineConfig, source: ModelSource, shard: Shard) -> int:
    """The tables that a runner keeps, and the activations of its largest eager step and its largest CUDA graph."""
    spec, head, size = source.spec, config.head, getattr(torch, config.dtype).itemsize
    rope_width = spec.by_kv_shape()[-1].head_dim + (spec.head_dim if spec.sliding_rope else 0)
    # An assistant uses the target's tables.
    rope_width += head.spec.blocks.head_dim if head and head.spec.has_cache else 0
    rope = 4 * source.max_len * rope_width
    table_entries = len(config.cache.layout.views) * config.cache.blocks_for(config.max_model_len)
    by_request = 4 * (config.max_requests + 1) * (table_entries + spec.vocab_size)
    # The final state, and a head's inputs.
    kept = size * config.max_batch_rows * spec.hidden_size * (1 + (len(head.spec.aux_layers) if head else 0))
    # The same again, for what a stage receives and for what it sends.
    kept *= 1 + min(2, shard.pp_size - 1)
    eager = _pass_bytes(config, spec, shard, config.max_batch_rows, max(_PROMPT_LOGIT_ROWS, config.max_logit_rows))
    graphs = sum(
        _pass_bytes(config, spec, shard, rows, min(rows, config.max_logit_rows)) for rows in config.graph_sizes[-1:]
    )
    uses_cudnn = source is config.target and config.suits_cudnn
    context = _context_bytes(shard.local_spec(spec), source.max_len) if uses_cudnn else 0
    return _OVERHEAD_BYTES + rope + by_request + kept + eager + graphs + context


def _dequantized_bytes(config: EngineConfig, spec: ModelSpec, keeps_fp8: bool) -> int:
    """A long prefill's copy of a weight-only matrix, at most."""
    is_weight_only = spec.quantization is not None and not (keeps_fp8 and spec.quantization.encodings == ["fp8"])
    return many_rows.MAX_DEQUANTIZED_BYTES if is_weight_only and config.max_batch_rows >= many_rows.MIN_ROWS else 0


def _context_bytes(held: ModelSpec, max_len: int) -> int:
    """cuDNN's copy of one layer's KV, for the longest context."""
    layers = [each for each in held.sublayers("attention") if not each.shares_kv]
    return cache_bytes(held.by_kv_shape()[0], max_len, torch.bfloat16) // max(1, len(layers))


def _pass_bytes(config: EngineConfig, spec: ModelSpec, shard: Shard, num_rows: int, logit_rows: int) -> int:
    # TP ranks all-gather the logits and then reorder them, which makes three copies.
    logit_rows = logit_rows * (3 if shard.tp_size > 1 else 1) + (2 * config.max_requests if config.head else 0)
    # The residual, a norm's output and two updates, and a head's input.
    states = num_rows * (5 if config.head else 4) * spec.hidden_size
    # Per-layer embeddings, their projection and its norm.
    states += num_rows * 3 * len(spec.layers) * spec.per_layer_width
    # Sublayers and the logits reuse each other's memory.
    mixer_width = max(map(_mixer_width, shard.local_spec(spec).by_kv_shape()))
    sublayer = max(num_rows * mixer_width, _feed_forward_values(spec, shard, num_rows))
    num_values = states + max(sublayer, logit_rows * spec.vocab_size)
    indexer = _INDEXER_BYTES + 8 * num_rows * spec.indexer.top_k if spec.indexer else 0
    return indexer + getattr(torch, config.dtype).itemsize * num_values


def _mixer_width(held: ModelSpec) -> int:
    """Activations for each row in the rank's widest attention or recurrent layer."""
    if latent := held.latent:
        return held.num_heads * (2 * held.head_dim + latent.plain_dim + latent.value_dim + 2 * latent.rank)
    attention = held.head_dim * (held.num_heads * (4 if held.gates_attention else 3) + 2 * held.num_kv_heads)
    return max(attention, 4 * held.recurrent.num_channels if held.recurrent else 0)


def _feed_forward_values(spec: ModelSpec, shard: Shard, num_rows: int) -> int:
    width = max((each.width or spec.intermediate_size for each in spec.sublayers("dense")), default=0)
    dense = num_rows * 3 * width // shard.tp_size
    if not (experts := spec.experts):
        return dense
    outer = experts.latent_width or spec.hidden_size
    # Any routing fits: there is room for all of a row's pairs.
    routed = experts.per_token * (outer + experts.width // (1 if shard.ep_size > 1 else shard.tp_size))
    if shard.exchanges_rows:
        routed = (routed + 2 * outer) * min(MAX_EXCHANGED_ROWS, num_rows * shard.ep_size // shard.tp_size)
    else:
        routed *= num_rows
    if spec.has_layer_scalars:
        # Both run in each layer, and they and the router each have their own input.
        return dense + routed + num_rows * 3 * spec.hidden_size
    return max(dense, routed + num_rows * 3 * experts.shared_width // shard.tp_size)
