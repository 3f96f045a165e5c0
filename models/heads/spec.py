"""Draft heads as plain numbers. The plan, the policy and the watchdog go by what a head declares here."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..spec import ModelSpec
from ..weights.quantization import Scheme

# speculators saves what only its trainer needs.
_SPARE_IN_SPECULATORS = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")


@dataclass(frozen=True)
class EagleSpec:
    first_block: str
    vocab_size: int  # of its logits
    has_embedding: bool  # otherwise it uses the target's; the same for `has_lm_head`
    has_lm_head: bool
    target_width: int = field(repr=False)  # of each state that it reads. A KV handshake has it from the target
    has_fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class HeadSpec:
    """A head that drafts one token in each pass."""

    implementation: str  # "module:class"
    blocks: ModelSpec  # its attention layers; `max_positions` is where it stops drafting
    num_stages: int = 1  # draft d comes from stage d mod this
    aux_layers: tuple[int, ...] = ()  # the target's layers whose inputs it reads; if none, the final state
    eagle: EagleSpec | None = None
    lm_head_scheme: Scheme | None = None  # it drafts with a copy of its LM head that is quantized at start-up

    @property
    def drafts_per_pass(self) -> int:
        return 1

    def num_passes(self, depth: Any) -> Any:
        """`depth` may be an array."""
        return -(-depth // self.drafts_per_pass)

    @property
    def rows_per_request(self) -> int:
        """In a draft pass."""
        return 1

    def lookahead(self, depth: int) -> int:
        """The KV slots that it needs beyond the target's. It writes one even when it does not draft."""
        return max(1, depth)

    @property
    def num_recomputed(self) -> int:
        """Hidden states are not cached, so after a prefix cache hit each stage needs one position recomputed."""
        return self.num_stages

    @property
    def has_cache(self) -> bool:
        """If so, it reads the target's states of every row, and not only of those that sample."""
        return True

    @property
    def cached_blocks(self) -> ModelSpec:
        return self.blocks if self.has_cache else self.blocks.with_layers()

    @property
    def state_width(self) -> int:
        """Of the state that a draft pass takes."""
        return self.blocks.hidden_size

    @property
    def vocab_size(self) -> int:
        """Of its logits."""
        return self.eagle.vocab_size if self.eagle else self.blocks.vocab_size

    def is_spare(self, name: str) -> bool:
        """Whether its checkpoint may have that weight, though the head does not need it."""
        return self.eagle is not None and name in _SPARE_IN_SPECULATORS

    def dtype_beside(self, target_dtype: str) -> str:
        return target_dtype


@dataclass(frozen=True, kw_only=True)
class AssistantSpec(HeadSpec):
    """Gemma 4's assistant. Its layers query the target's cache."""

    target_width: int
    target_layers: tuple[int, ...]  # for each of its layers, the attention layer of the target whose KV it reads
    num_clusters: int  # of its vocabulary; with none, every token gets a logit
    kept_clusters: int

    @property
    def num_recomputed(self) -> int:
        return 0

    @property
    def has_cache(self) -> bool:
        return False

    @property
    def state_width(self) -> int:
        return self.target_width

    def is_spare(self, name: str) -> bool:
        # Its logits take one of these, and it embeds with the target's.
        return name.startswith((*self.blocks.spare, "model.embed_tokens.", "lm_head.", "masked_embedding."))


class BlockMask(NamedTuple):
    """What a block's rows see in one layer."""

    is_causal: bool  # otherwise each row sees the whole block
    has_fixed_window: bool  # the window ends before the anchor, and not at each row


class MarkovSpec(NamedTuple):
    kind: Literal["vanilla", "gated", "rnn"]
    rank: int
    top_k: int | None  # if set, only that many tokens get a bias, and can be drawn


class SelectorSpec(NamedTuple):
    rank: int
    top_k: int


class ConvolutionSpec(NamedTuple):
    num_taps: int
    group_size: int


@dataclass(frozen=True, kw_only=True)
class BlockHeadSpec(HeadSpec):
    """DFlash, DFlash 2 or DSpark. One pass over the anchor and some mask tokens drafts a whole block."""

    num_drafts: int
    samples_from_anchor: bool  # otherwise the anchor's row predicts nothing
    mask_token_id: int
    masks: tuple[BlockMask, ...]  # by layer
    target_width: int
    draft_vocab_size: int
    has_embedding: bool  # otherwise it uses the target's; the same for `has_lm_head`
    has_lm_head: bool
    mask_embedding: tuple[float, ...] = field(default=(), repr=False)  # in place of the mask token's
    markov: MarkovSpec | None = None
    confidence_inputs: Literal["states", "states and markov"] | None = None
    selector: SelectorSpec | None = None
    convolution: ConvolutionSpec | None = None

    @property
    def drafts_per_pass(self) -> int:
        return self.num_drafts

    @property
    def rows_per_request(self) -> int:
        """The same at any depth, since a shorter block would change the logits of all its rows."""
        return self.num_drafts + (not self.samples_from_anchor)

    def lookahead(self, depth: int) -> int:
        return self.rows_per_request if depth else 0

    @property
    def num_recomputed(self) -> int:
        """A position's KV depends on no later token."""
        return 0

    @property
    def vocab_size(self) -> int:
        return self.draft_vocab_size

    def is_spare(self, name: str) -> bool:
        return name in _SPARE_IN_SPECULATORS

    def dtype_beside(self, target_dtype: str) -> str:
        """These heads are trained in bfloat16, and overflow in float16."""
        return "bfloat16" if target_dtype == "float16" else target_dtype
