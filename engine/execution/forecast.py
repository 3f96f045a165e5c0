"""The footprints that a start will measure, worked out from the config alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...kernels import fp8
from ...models.sharding import WHOLE, Shard
from ...models.spec import ModelSpec
from ..assembly import longest_fit, size_pool
from ..config.resolved import DRAFT_RUN_ROWS, EngineConfig, ModelSource
from ..role import Footprint
from .memory import free_and_total_bytes
from .sizes import ModelSizes, check_fit, size_model

# The indexer scores this many positions at once, in float32.
_INDEXER_BYTES = 4 * 2**26
_PROMPT_LOGIT_ROWS = 256


class Hardware(NamedTuple):
    device: str
    total_bytes: int
    free_bytes: int
    multiplies_fp8: bool = False  # in 16 bits

    @classmethod
    def hopper(cls, size_bytes: int) -> "Hardware":
        return cls("cuda", size_bytes, size_bytes, True)

    @classmethod
    def here(cls, name: str) -> "Hardware":
        """A GPU counts as empty: asking what is free would leave a CUDA context on it."""
        device = torch.device(name)
        if name == "cuda":
            free_bytes = total_bytes = torch.cuda.get_device_properties(device).total_memory
        else:
            free_bytes, total_bytes = free_and_total_bytes(device)
        return cls(name, total_bytes, free_bytes, fp8.multiplies_fp8(device, torch.bfloat16))


class Load(NamedTuple):
    """One model on one device."""

    sizes: ModelSizes
    working_bytes: int  # an estimate; a CPU's start does not count it

    @property
    def fixed_bytes(self) -> int:
        return self.sizes.weight_bytes + self.sizes.state_bytes + self.working_bytes


class Forecast:
    def __init__(self, config: EngineConfig, hardware: Hardware) -> None:
        self._config, self._hardware = config, hardware
        self._keeps_fp8 = hardware.multiplies_fp8 and getattr(torch, config.dtype).itemsize == 2
        layout, experts = config.layout, config.target.spec.experts
        # The last rank has the most of experts that do not divide evenly.
        is_uneven = experts is not None and layout.spreads_experts and experts.count % layout.num_ranks > 0
        shard = layout.shard(layout.seat_of((layout.num_ranks - 1) * is_uneven))
        self.rank = self._load(config.target, shard, config.depth + 1)
        self.draft = self._load(config.draft, WHOLE, DRAFT_RUN_ROWS) if config.draft else None

    def _load(self, source: ModelSource, shard: Shard, run_rows: int) -> Load:
        sizes = size_model(self._config, source.spec, shard, run_rows, self._keeps_fp8)
        return Load(sizes, _working_bytes(self._config, source, shard) if self._config.device == "cuda" else 0)

    def footprints(self) -> list[Footprint]:
        """On the fullest device. A GPU holds a rank and perhaps a draft model; a CPU holds every one."""
        config, layout, on_cpu = self._config, self._config.layout, self._config.device == "cpu"
        loads = [self.rank] * (layout.num_ranks if on_cpu else 1)
        loads += [self.draft] * (layout.num_groups if on_cpu else 1) if self.draft else []
        check_fit(config, _together([each.sizes for each in loads]), self._hardware.free_bytes)
        free_bytes, total_bytes = self._hardware.free_bytes, self._hardware.total_bytes
        free_bytes -= sum(each.fixed_bytes for each in loads)
        return [Footprint(each.fixed_bytes, each.sizes.block_bytes, free_bytes, total_bytes, "") for each in loads]

    def num_blocks(self) -> int:
        return size_pool(self._config, self.footprints())

    def longest_fit(self) -> int:
        return longest_fit(self._config, self.footprints())


def _together(sizes: Sequence[ModelSizes]) -> ModelSizes:
    return ModelSizes._make(map(sum, zip(*sizes, strict=True)))


def _working_bytes(config: EngineConfig, source: ModelSource, shard: Shard) -> int:
    """The tables that a runner keeps, and the activations of its largest step."""
    spec, head, size = source.spec, config.head, getattr(torch, config.dtype).itemsize
    rope = 4 * source.max_len * (spec.head_dim + (head.spec.blocks.head_dim if head else 0))
    by_request = 4 * (config.max_requests + 1) * (config.blocks_for(config.max_model_len) + spec.vocab_size)
    # Ranks gather their parts of the logits, and then put them in order.
    logit_rows = max(_PROMPT_LOGIT_ROWS, config.max_draws) * (3 if shard.tensor_size > 1 else 1)
    logit_rows += 2 * config.max_requests * (head is not None)
    # The final state, the residual, a norm's output and two updates; a head's inputs besides.
    num_states = 5 + (len(head.spec.taps) + 3 if head else 0)
    row_values = num_states * spec.hidden_size + _mixer_width(shard.attention_of(spec))
    row_values += _feed_forward_width(spec, shard)
    indexer = _INDEXER_BYTES + 8 * config.max_batch_rows * spec.indexer.top_k if spec.indexer else 0
    return rope + by_request + indexer + size * (logit_rows * spec.vocab_size + config.max_batch_rows * row_values)


def _mixer_width(held: ModelSpec) -> int:
    """The values that a row has in a rank's widest attention or recurrent layer."""
    if latent := held.latent:
        return held.num_heads * (2 * held.head_dim + latent.plain_dim + latent.value_dim + 2 * latent.rank)
    attention = held.head_dim * (held.num_heads * (3 + held.gates_attention) + 2 * held.num_kv_heads)
    return max(attention, 4 * held.recurrent.num_channels if held.recurrent else 0)


def _feed_forward_width(spec: ModelSpec, shard: Shard) -> int:
    dense = 3 * spec.intermediate_size // shard.tensor_size if spec.sublayers("dense") else 0
    if not (experts := spec.experts):
        return dense
    outer, is_spread = experts.latent_width or spec.hidden_size, shard.expert_size > 1
    routed = experts.per_token * (outer + experts.width // (1 if is_spread else shard.tensor_size))
    # At worst a rank is sent the rows of every group, and sends as many back.
    exchanged = 4 * outer * shard.expert_size // shard.tensor_size if is_spread else 0
    return max(dense, routed + exchanged + 3 * experts.shared_width // shard.tensor_size)
