"""Bounds a step's prefill while requests decode.

On a GPU a decode step waits for memory, so a short chunk rides along almost free, and stalls no stream. The chunks grow
with the number of waiting prompts.

Under DP+EP every DP group waits for the slowest, so one long prompt stalls all. There the bound is a time. The
coordinator learns what prefill takes from the steps that are served, and each scheduler cuts its chunks to fit.
"""

import math
from collections.abc import Collection

from ...models.spec import ModelSpec
from ..config.engine_config import EngineConfig
from ..messages import BatchSizes

# A prompt advances by this much whatever that takes, so that it ends.
MIN_CHUNK_TOKENS = 16
# A step's fewest rows for prefill. An MoE needs more before its GEMMs are bound by compute.
_MIN_SHARE, _MIN_MOE_SHARE = 256, 768
# A step is filled up to a multiple of this, since a GEMM costs whole tiles.
_TILE_ROWS = 256
# The weight that the estimates keep at each new step.
_DECAY = 0.8
# One pause of a host says nothing about the next step, so a step counts for at most this many times the estimate.
_MAX_SURPRISE = 3
# More than any step costs, and still safe to compute with.
_NO_LIMIT = 1e12


class PrefillCost:
    """A token without context costs 1. Attention adds to that in proportion to the token's position."""

    def __init__(self, spec: ModelSpec) -> None:
        width = spec.num_heads * (2 * spec.latent.rank + spec.head_dim if spec.latent else 2 * spec.head_dim)
        if spec.indexer:
            width = spec.indexer.num_heads * spec.indexer.head_dim
        # In multiply-adds. A token goes through about 12 * hidden_size ** 2 weights in a layer, dense or MoE.
        self._per_position = len(spec.sublayers("attention")) * width / (len(spec.layers) * 12 * spec.hidden_size**2)

    def of(self, start: int, num_tokens: int) -> float:
        return num_tokens * (1 + self._per_position * (start + num_tokens / 2))

    def tokens_within(self, cost: float, start: int) -> int:
        """The inverse of `of`."""
        first = 1 + self._per_position * start
        return int(2 * cost / (first + math.sqrt(first**2 + 2 * self._per_position * cost)))


class PrefillTimer:
    """The coordinator's estimate of the prefill cost that fits in `max_prefill_step_ms`."""

    def __init__(self, config: EngineConfig) -> None:
        self._limit_s = config.options.max_prefill_step_ms / 1000
        self._decode_s, self._is_decoding = 0.0, False
        # Decayed sums, so that a large chunk counts for more than a small one, whose time is mostly noise.
        self._prefill_s = self._cost = 0.0

    def note_step(self, batches: Collection[BatchSizes], took_s: float) -> None:
        cost = max(each.prefill_cost for each in batches)
        if not cost:
            took_s = min(took_s, _MAX_SURPRISE * self._decode_s or took_s)
            self._decode_s = _DECAY * (self._decode_s or took_s) + (1 - _DECAY) * took_s
            return
        added_s = max(0.0, took_s - self._decode_s)
        if self._cost:
            added_s = min(added_s, _MAX_SURPRISE * max(self._limit_s, cost * self._prefill_s / self._cost))
        self._prefill_s, self._cost = _DECAY * self._prefill_s + added_s, _DECAY * self._cost + cost

    def max_cost(self, batches: Collection[BatchSizes]) -> float | None:
        """Asked at each step. None if no request decodes, so that none would gain from a short step."""
        # A group that is late misses a step, and is still decoding.
        was_decoding, self._is_decoding = self._is_decoding, any(each.decode_rows for each in batches)
        if not (was_decoding or self._is_decoding):
            return None
        return min(_NO_LIMIT, self._limit_s * self._cost / self._prefill_s) if self._prefill_s else _NO_LIMIT


class PrefillBudget:
    """A scheduler's share of one step for prefill."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._costs = PrefillCost(config.target.spec) if config.layout.is_dp_ep else None
        self.max_cost: float | None = None  # the coordinator's latest
        self.spent = 0.0

    def begin_step(self, decode_rows: int, num_decoding: int, num_prompts: int) -> None:
        """`num_prompts` counts the requests that are in prefill or wait for it."""
        self.spent, max_rows = 0.0, self._config.max_batch_rows
        if num_decoding and self._config.device == "cuda" and not self._config.layout.is_dp_ep:
            least = _MIN_MOE_SHARE if self._config.target.spec.experts else _MIN_SHARE
            share = max(least, num_prompts, max_rows * num_prompts // num_decoding)
            max_rows = min(max_rows, math.ceil((decode_rows + share) / _TILE_ROWS) * _TILE_ROWS)
        # An eager step is slower by more than its rows say, and for every DP group.
        if self.max_cost is not None and self._config.fits_graph(decode_rows + MIN_CHUNK_TOKENS):
            max_rows = min(max_rows, self._config.graph_sizes[-1])
        self._rows_left = max_rows - decode_rows

    @property
    def has_room(self) -> bool:
        return self._rows_left > 0 and (self.max_cost is None or self.spent < self.max_cost)

    def take(self, start: int, wanted: int, reserved: int = 0) -> int:
        """The size of a prompt's next chunk: at least 1. `reserved` rows are left for other prompts."""
        num_tokens = min(wanted, self._rows_left - reserved)
        if self._costs and self.max_cost is not None:
            affordable = self._costs.tokens_within(max(0.0, self.max_cost - self.spent), start)
            num_tokens = min(num_tokens, max(affordable, 0 if self.spent else MIN_CHUNK_TOKENS))
        num_tokens = max(1, num_tokens)
        self._rows_left -= num_tokens
        self.spent += self._costs.of(start, num_tokens) if self._costs else 0
        if num_tokens < wanted:
            # Later prompts wait their turn, and do not start with the crumbs.
            self._rows_left = 0
        return num_tokens
