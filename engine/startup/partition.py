"""Chooses the layers of each pipeline stage, so that the stages take about equally long in a decode step.

Under load such a step reads nearly all of a stage's weights, so their bytes stand for its time.
"""

from dataclasses import replace

import torch

from ...models.decoder import weight_bytes
from ...models.errors import StartupError
from ...models.heads.spec import AssistantSpec
from ...models.parallel.sharding import UNSHARDED, Shard
from ...models.parallel.stages import Partition, even_partition, stage_starts
from ...models.spec import Layer, ModelSpec
from ..config.engine_config import EngineConfig
from ..config.parallel import TARGET, ActorId

# The most work that the last stage hands to the others. In memory and in prefill, they gain nothing for it.
_MAX_HANDED_SHARE = 0.1


def _layer_bytes(config: EngineConfig, spec: ModelSpec, shard: Shard) -> list[int]:
    def with_only(*layers: Layer) -> int:
        dtype, device = getattr(torch, config.dtype), torch.device(config.device)
        return weight_bytes(replace(spec, layers=layers), dtype, device, shard, keeps_fp8=device.type == "cuda")

    return [with_only(layer) - with_only() for layer in spec.layers]


def _lm_head_bytes(config: EngineConfig, vocab_size: int, width: int, shard: Shard) -> int:
    return shard.vocab_per_rank(vocab_size) * width * getattr(torch, config.dtype).itemsize


def _drafting_bytes(config: EngineConfig, shard: Shard) -> int:
    # Both sides of a recurrent state's transfer need one partition, whatever their drafters.
    if config.options.kv_transfer_config and config.target.spec.recurrent:
        return 0
    if config.head:
        head = config.head.spec
        blocks = sum(_layer_bytes(config, head.blocks, shard)) // head.num_stages
        logits = _lm_head_bytes(config, head.vocab_size, head.blocks.hidden_size, shard)
        return config.num_draft_passes(config.num_speculative_tokens) * (blocks + logits)
    if config.draft:
        spec = config.draft.spec
        logits = _lm_head_bytes(config, spec.vocab_size, spec.hidden_size, UNSHARDED)
        return config.num_speculative_tokens * (sum(_layer_bytes(config, spec, UNSHARDED)) + logits)
    return 0


def _latest_start(config: EngineConfig) -> int:
    """Of the last stage. Each layer of a model with an assistant has one attention."""
    head = config.head.spec if config.head else None
    return min(head.target_layers) if isinstance(head, AssistantSpec) else len(config.target.spec.layers)


def choose_partition(config: EngineConfig) -> Partition:
    spec, pp_size, given = config.target.spec, config.layout.pp_size, config.options.pp_layer_partition
    if pp_size == 1:
        return ()
    latest = _latest_start(config)
    starts = [each for each in stage_starts(spec, pp_size) if each <= latest]
    if len(starts) < pp_size - 1 or sum(given[:-1]) > latest:
        raise StartupError(
            f"the assistant reads the KV of layer {latest}, which would not be on the last stage. "
            + ("Give that more layers in pp_layer_partition." if given else "Lower pipeline_parallel_size.")
        )
    if given:
        return tuple(given)
    shard = config.layout._replace(pp_size=1).shard(ActorId(TARGET))
    costs = _layer_bytes(config, spec, shard)
    beside = _lm_head_bytes(config, spec.vocab_size, spec.hidden_size, shard) + _drafting_bytes(config, shard)
    costs[-1] += min(beside, int(_MAX_HANDED_SHARE * sum(costs)))
    return even_partition(costs, starts, pp_size)
