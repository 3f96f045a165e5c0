"""The memory that training takes, from the config alone."""

import math

import torch

from ...models.heads.loading import head_shapes
from ..config.engine_config import EngineConfig
from ..config.training import BATCH_SHAPES

# Float32 weights, gradients, momentum and average, a step's copy with its gradient, and three heads to judge.
_BYTES_PER_WEIGHT = 26
# For each draft of a batch: what a layer keeps for each channel, and the loss for each token.
_BYTES_PER_CHANNEL, _BYTES_PER_LOGIT = 50, 32
# A narrow model's buffer would otherwise hold more rows than it is worth.
_MAX_BUFFER_ROWS = 2**22


def training_dtype(device: torch.device) -> torch.dtype:
    """Where a CPU only imitates bfloat16, its GEMMs take several times as long."""
    is_fast = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32


def state_widths(config: EngineConfig) -> tuple[int, int]:
    """Of a row's auxiliary states, and of its final one."""
    assert config.head is not None
    return len(config.head.spec.aux_layers) * config.target.spec.hidden_size, config.target.spec.hidden_size


def buffer_rows(config: EngineConfig) -> int:
    assert config.training is not None
    return min(_MAX_BUFFER_ROWS, int(config.training.options.buffer_gib * 2**30) // (2 * sum(state_widths(config))))


def trainer_bytes(config: EngineConfig) -> int:
    """An estimate, for the trainer's device. On a CPU, that holds the buffer too."""
    assert config.head is not None
    spec, target, shape = config.head.spec, config.target.spec, BATCH_SHAPES[config.device]
    num_drafts = shape.num_windows * shape.num_anchors * config.num_speculative_tokens
    per_draft = _BYTES_PER_CHANNEL * spec.blocks.hidden_size * len(spec.blocks.layers)
    per_draft += _BYTES_PER_LOGIT * min(shape.num_tokens, spec.vocab_size)
    rows = 2 * shape.num_rows + (buffer_rows(config) if config.device == "cpu" else 0)
    borrowed = (1 if target.tied_embeddings else 2) * target.vocab_size * target.hidden_size
    own = sum(map(math.prod, head_shapes(spec).values()))
    return _BYTES_PER_WEIGHT * own + 2 * borrowed + num_drafts * per_draft + 2 * rows * sum(state_widths(config))
