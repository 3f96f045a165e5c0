"""The resolved configuration, like vLLM's `VllmConfig`. All roles of an engine hold the same one."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...kernels.sampling.thinking import Markers
from ...models.cache_layout import CacheLayout, for_stage, grouped_by_window, saved_state_slots
from ...models.heads.spec import HeadSpec
from ...models.parallel.sharding import Shard
from ...models.parallel.stages import Partition
from ...models.spec import ModelSpec
from .cache import CacheConfig
from .capture import CaptureSpec
from .commits import Commits
from .options import Options
from .parallel import TARGET, ActorId, ParallelLayout
from .speculation import SpeculativeOptions
from .training import TrainingSpec
from .transfer import CompatibilityProfile, TransferOptions

# Attention's narrow decode tiles would read the KV cache too often for a longer query.
MAX_DECODE_QUERY_LEN = 65
MAX_GRAPH_ROWS = 1024
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MAX_GRAPH_ROWS + 1, 64))
# With fewer rows, expanding MLA's latents costs more than it saves.
MIN_EXPANDED_ROWS = 128
# With this many attention scores it saves what launching a layer's kernels takes. Tuned on Hopper.
_EAGER_SCORES = 2**27
DEFAULT_NUM_SEQS = 256
# A draft model's first pass of a step may also take the previous step's last draft.
DRAFT_QUERY_LEN = 2


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    folder: Path | None  # None stands for random weights
    max_len: int
    cache_scales: tuple[tuple[float, float], ...] | None = None  # only for a KV cache in FP8


class HeadSource(NamedTuple):
    spec: HeadSpec
    folder: Path | None


@dataclass(frozen=True)
class EngineConfig:
    options: Options  # exactly as given, since an ingress identifies its model's replicas by them
    target: ModelSource
    draft: ModelSource | None
    device: str
    dtype: str
    max_batch_rows: int
    steps_in_flight: int
    graph_sizes: tuple[int, ...]  # padded row counts, ascending; empty without CUDA graphs
    eos_token_ids: frozenset[int]
    tokenizer_json: str
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # by field of `SamplingParams`
    default_max_tokens: int | None = None
    max_output_tokens: int | None = None
    tokenizer_folder: Path | None = None
    thinking_markers: Markers | None = None
    draft_method: str = ""  # as given, or as the drafter's files show
    head: HeadSource | None = None
    speculation_defaults: dict[str, Any] = field(default_factory=dict)  # the keys that the drafter's files settle
    has_unused_head: bool = False  # speculation is off, though the checkpoint has an MTP head
    profile: CompatibilityProfile | None = None  # with `kv_transfer_config`
    capture: CaptureSpec | None = None
    training: TrainingSpec | None = None  # if set, `head` has no weights until a trained one is swapped in
    caches_prefixes: bool = True
    commits: Commits = Commits()  # noqa: RUF009
    default_num_seqs: int = DEFAULT_NUM_SEQS  # for options without `max_num_seqs`
    dp_size: int = 0  # once an elastic engine has changed it
    pp_partition: Partition = ()

    @property
    def pinned_options(self) -> Options:
        """The options with revisions pinned to commits, for any other reader of the models' files."""
        return self.commits.pin(self.options)

    @property
    def model_name(self) -> str:
        return self.options.served_model_name[0]

    @cached_property
    def layout(self) -> ParallelLayout:
        dp_size = self.dp_size or self.options.data_parallel_size
        return self.options.layout._replace(dp_size=dp_size, pp_partition=self.pp_partition)

    def with_dp_size(self, dp_size: int) -> "EngineConfig":
        return self if dp_size == self.layout.dp_size else replace(self, dp_size=dp_size)

    @property
    def moe_specs(self) -> list[ModelSpec]:
        """Of the target and its head, those that have experts."""
        return [each for each in (self.target.spec, self.head and self.head.spec.blocks) if each and each.experts]

    @property
    def max_model_len(self) -> int:
        return self.target.max_len

    def with_max_len(self, max_len: int) -> "EngineConfig":
        """Also limits the drafters to that length."""
        draft, head, speculation = self.draft, self.head, self.options.speculative_config
        drafted_len = min(max_len, (speculation.max_model_len if speculation else None) or max_len)
        if draft:
            draft = replace(draft, max_len=min(drafted_len, draft.spec.max_positions))
        if head:
            head = head._replace(spec=replace(head.spec, blocks=replace(head.spec.blocks, max_positions=drafted_len)))
        return replace(self, target=replace(self.target, max_len=max_len), draft=draft, head=head)

    def with_default_num_seqs(self, count: int) -> "EngineConfig":
        """Also sets the CUDA graph sizes. The largest decode step gets a size of its own."""
        config = replace(self, default_num_seqs=count)
        if self.device != "cuda" or self.options.enforce_eager:
            return config
        sizes = {*_GRAPH_SIZES, config.max_logit_rows, config.max_batch_rows}
        most_rows = min(config.max_batch_rows, MAX_GRAPH_ROWS)
        return replace(config, graph_sizes=tuple(sorted(size for size in sizes if size <= most_rows)))

    @property
    def has_priorities(self) -> bool:
        return self.options.scheduling_policy == "priority"

    @property
    def num_speculative_tokens(self) -> int:
        return self.speculation.depth if self.options.speculative_config else 0

    def num_draft_passes(self, depth: int) -> int:
        """Of a head, in a step in which no request gets more drafts than `depth`."""
        return self.head.spec.num_passes(depth) if self.head else 0

    @property
    def adapts_depth(self) -> bool:
        return self.num_speculative_tokens > 0 and self.speculation.enable_adaptive_verification

    @property
    def cuts_drafts(self) -> bool:
        """Whether the policy may cut a block of drafts by its confidences. That would bias the ratio rule."""
        if not (self.adapts_depth and self.head and self.head.spec.drafts_per_pass > 1) or self.pads_to_planned_rows:
            return False
        return not (self.speculation.uses_ratio_rule or self.speculation.synthetic_rates or self.layout.pp_size > 1)

    @property
    def drafts_given_tokens(self) -> bool:
        """Whether predictions and a grammar's forced tokens are drafted. The ratio rule needs every draft's logits."""
        return self.num_speculative_tokens > 0 and not self.speculation.uses_ratio_rule

    @property
    def pads_to_planned_rows(self) -> bool:
        """Under DP+EP the planned rows pick the CUDA graph, so using fewer of them saves nothing."""
        return self.layout.is_dp_ep and bool(self.graph_sizes)

    @property
    def head_dtype(self) -> str:
        return self.head.spec.dtype_beside(self.dtype) if self.head else self.dtype

    @property
    def lookup_method(self) -> str:
        """The drafter that works from token ids alone, if there is one."""
        if self.head or self.draft:
            return self.speculation.lookup or ""
        return self.draft_method

    @cached_property
    def speculation(self) -> SpeculativeOptions:
        assert self.options.speculative_config is not None
        return self.options.speculative_config.model_copy(update=self.speculation_defaults)

    @property
    def transfer(self) -> TransferOptions:
        assert self.options.kv_transfer_config is not None
        return self.options.kv_transfer_config

    @property
    def max_requests(self) -> int:
        return min(self.options.max_num_seqs or self.default_num_seqs, self.max_batch_rows)

    @property
    def max_logit_rows(self) -> int:
        """The most rows of the target's logits in a step."""
        return min(self.max_batch_rows, self.max_requests * (self.num_speculative_tokens + 1))

    @property
    def has_fp8_cache(self) -> bool:
        """The target's. A drafter's cache does not follow it."""
        return self.options.kv_cache_dtype == "fp8"

    @property
    def has_fp8_head_cache(self) -> bool:
        """Of the cache that a head reads."""
        if not self.head:
            return False
        return self.speculation.kv_cache_dtype == "fp8" if self.head.spec.has_cache else self.has_fp8_cache

    @cached_property
    def cache(self) -> CacheConfig:
        spec, has_transfers = self.target.spec, self.options.kv_transfer_config is not None
        held = self.layout.shard(ActorId(TARGET)).local_spec(spec)
        layout, state_slots = grouped_by_window(held), 0
        # A drafter's KV lies in the first group's blocks, here or in a decode engine.
        if self.head or self.draft or has_transfers:
            layout = layout.keeping_first_group()
        if spec.recurrent:
            item_bytes = 4 if self.dtype == "float32" else 2
            state_slots = saved_state_slots(held, item_bytes, 1 if self.has_fp8_cache else item_bytes)
        head, depth = self.head.spec if self.head else None, self.num_speculative_tokens
        num_recomputed = head.num_recomputed if head else 0
        step_slots = self.max_batch_rows + (head.lookahead(depth) if head else depth)
        return CacheConfig(layout, self.options.block_size, step_slots, state_slots, num_recomputed, has_transfers)

    def cache_layout_of(self, shard: Shard) -> CacheLayout:
        """Where that rank's layers of the target lie in a block."""
        return for_stage(shard.local_spec(self.target.spec), shard.stage_spec(self.target.spec))

    @property
    def saves_states(self) -> bool:
        """Whether recurrent states are ever copied into blocks of the KV pool."""
        return self.cache.state_slots > 0 and (self.caches_prefixes or self.cache.has_transfers)

    @property
    def decode_graph_sizes(self) -> list[int]:
        """The sizes that a step without prefill can have, and so any step's logits."""
        return [size for size in self.graph_sizes if size <= self.padded_size(self.max_logit_rows)]

    def fits_graph(self, num_rows: int) -> bool:
        return bool(self.graph_sizes) and num_rows <= self.graph_sizes[-1]

    @property
    def suits_cudnn(self) -> bool:
        """Whether the target's long prefill chunks may use cuDNN's attention."""
        is_16_bits = self.device == "cuda" and self.dtype != "float32"
        return is_16_bits and not (self.options.batch_invariant or self.target.spec.indexer)

    def is_faster_eager(self, start: int, num_rows: int) -> bool:
        """Whether a prefill chunk should leave the CUDA graphs, in which MLA can only use its slower absorbed form."""
        if num_rows < MIN_EXPANDED_ROWS or not (self.suits_cudnn and self.target.spec.latent):
            return False
        return self.target.spec.num_heads // self.layout.tp_size * num_rows * (start + num_rows // 2) >= _EAGER_SCORES

    def max_draft_rows(self, num_requests: int) -> int:
        """The most drafts in a step at an adaptive depth.

        They never take a step out of its CUDA graph. An eager step's cost is not measured, and under EP every DP group
        would pay it.
        """
        return (self.graph_sizes[-1] if self.fits_graph(num_requests) else self.max_batch_rows) - num_requests

    def graph_size(self, num_rows: int) -> int:
        return self.graph_sizes[bisect_left(self.graph_sizes, num_rows)]

    def padded_size(self, num_rows: int) -> int:
        """The next CUDA graph size, or `num_rows` if no graph is large enough."""
        return self.graph_size(num_rows) if self.fits_graph(num_rows) else num_rows
