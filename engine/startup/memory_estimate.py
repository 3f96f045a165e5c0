"""Estimates from the config alone the memory footprints that a start would measure."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...kernels.linear import fp8_gemm
from ...models.parallel.sharding import UNSHARDED, Shard
from ...models.spec import ModelSpec
from ..config.engine_config import DRAFT_QUERY_LEN, EngineConfig, ModelSource
from ..execution.memory import free_and_total_bytes
from ..execution.sizes import ModelSizes, check_fit, size_model
from ..role import MemoryFootprint
from .kv_cache_size import longest_fit, size_kv_cache

# The indexer scores this many positions at once, in float32.
_INDEXER_BYTES = 4 * 2**26
_PROMPT_LOGIT_ROWS = 256


class Hardware(NamedTuple):
    device: str
    total_bytes: int
    free_bytes: int
    has_fp8_gemm: bool = False  # with 16-bit activations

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
        return cls(name, total_bytes, free_bytes, fp8_gemm.has_fp8_gemm(device, torch.bfloat16))


class ModelMemory(NamedTuple):
    """One model's memory on one device."""

    sizes: ModelSizes
    working_bytes: int  # estimated activations; 0 on a CPU

    @property
    def fixed_bytes(self) -> int:
        return self.sizes.weight_bytes + self.sizes.state_bytes + self.working_bytes


class MemoryEstimate:
    def __init__(self, config: EngineConfig, hardware: Hardware) -> None:
        self._config, self._hardware = config, hardware
        self._keeps_fp8 = hardware.has_fp8_gemm and getattr(torch, config.dtype).itemsize == 2
        layout, experts = config.layout, config.target.spec.experts
        # When the experts do not divide evenly, the last rank has the most.
        is_uneven = experts is not None and layout.uses_ep and experts.count % layout.num_ranks > 0
        shard = layout.shard(layout.actor_id_of(layout.num_ranks - 1 if is_uneven else 0))
        self.rank = self._load(config.target, shard, config.num_speculative_tokens + 1)
        self.draft = self._load(config.draft, UNSHARDED, DRAFT_QUERY_LEN) if config.draft else None

    def _load(self, source: ModelSource, shard: Shard, query_len: int) -> ModelMemory:
        sizes = size_model(self._config, source.spec, shard, query_len, self._keeps_fp8)
        return ModelMemory(sizes, _working_bytes(self._config, source, shard) if self._config.device == "cuda" else 0)

    def footprints(self) -> list[MemoryFootprint]:
        """Those on the fullest device. A GPU holds one rank and perhaps a draft model. A CPU holds them all."""
        config, layout, on_cpu = self._config, self._config.layout, self._config.device == "cpu"
        loads = [self.rank] * (layout.num_ranks if on_cpu else 1)
        loads += [self.draft] * (layout.dp_size if on_cpu else 1) if self.draft else []
        check_fit(config, _together([each.sizes for each in loads]), self._hardware.free_bytes)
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


def _working_bytes(config: EngineConfig, source: ModelSource, shard: Shard) -> int:
    """The tables that a runner keeps, and the activations of its largest step."""
    spec, head, size = source.spec, config.head, getattr(torch, config.dtype).itemsize
    rope = 4 * source.max_len * (spec.head_dim + (head.spec.blocks.head_dim if head else 0))
    by_request = 4 * (config.max_requests + 1) * (config.blocks_for(config.max_model_len) + spec.vocab_size)
    # TP ranks all-gather the logits and then reorder them, which makes three copies.
    logit_rows = max(_PROMPT_LOGIT_ROWS, config.max_logit_rows) * (3 if shard.tp_size > 1 else 1)
    if head:
        logit_rows += 2 * config.max_requests
    # The final state, the residual, a norm's output and two updates, and a head's inputs.
    num_states = 5 + (len(head.spec.aux_layers) + 3 if head else 0)
    row_values = num_states * spec.hidden_size + _mixer_width(shard.local_spec(spec))
    row_values += _feed_forward_width(spec, shard)
    indexer = _INDEXER_BYTES + 8 * config.max_batch_rows * spec.indexer.top_k if spec.indexer else 0
    return rope + by_request + indexer + size * (logit_rows * spec.vocab_size + config.max_batch_rows * row_values)


def _mixer_width(held: ModelSpec) -> int:
    """Activations for each row in the rank's widest attention or recurrent layer."""
    if latent := held.latent:
        return held.num_heads * (2 * held.head_dim + latent.plain_dim + latent.value_dim + 2 * latent.rank)
    attention = held.head_dim * (held.num_heads * (4 if held.gates_attention else 3) + 2 * held.num_kv_heads)
    return max(attention, 4 * held.recurrent.num_channels if held.recurrent else 0)


def _feed_forward_width(spec: ModelSpec, shard: Shard) -> int:
    dense = 3 * spec.intermediate_size // shard.tp_size if spec.sublayers("dense") else 0
    if not (experts := spec.experts):
        return dense
    outer, uses_ep = experts.latent_width or spec.hidden_size, shard.ep_size > 1
    routed = experts.per_token * (outer + experts.width // (1 if uses_ep else shard.tp_size))
    # At worst a rank receives the rows of every DP group, and sends as many back.
    exchanged = 4 * outer * shard.ep_size // shard.tp_size if uses_ep else 0
    return max(dense, routed + exchanged + 3 * experts.shared_width // shard.tp_size)
