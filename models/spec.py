"""A model's shape as plain numbers, so that roles without a model need neither torch nor transformers."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class RopeSpec:
    inverse_frequencies: tuple[float, ...]
    amplitude: float
    is_interleaved: bool = False  # neighbours turn together, not a head's halves


@dataclass(frozen=True)
class LatentSpec:
    """With it, `head_dim` is the rotary part of a head."""

    query_rank: int | None
    rank: int
    plain_dim: int  # the rest of a query or key
    value_dim: int


@dataclass(frozen=True)
class ExpertLayout:
    """What a checkpoint calls the tensors of a layer's experts."""

    block: str = "mlp"
    router: str = "gate.weight"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    is_stacked: bool = False  # two matrices, gate with up and then down, each hold all experts
    choice_bias: str | None = None
    is_bias_a_row: bool = False


@dataclass(frozen=True)
class ExpertSpec:
    layers: tuple[int, ...]  # the others are dense
    count: int
    per_token: int
    width: int
    layout: ExpertLayout = ExpertLayout()
    shared_width: int = 0
    uses_sigmoid: bool = False
    groups: tuple[int, int] = (1, 1)  # how many there are, and how many a token chooses from
    normalises: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        num_groups, kept_groups = self.groups
        size, is_uneven = divmod(self.count, num_groups)
        if is_uneven or not 0 < self.per_token <= size * min(self.groups) or (kept_groups < num_groups and size < 2):
            raise ValueError(
                f"a token can't take {self.per_token} of {self.count} experts from {kept_groups} of {num_groups} groups"
            )


# The rows and columns that share a scale. 0 means all.
PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)


@dataclass(frozen=True)
class Fp8Spec:
    block: tuple[int, int] | None  # rows and columns; a matrix may also have one scale, or one for each row


class MtpLayer(NamedTuple):
    """What a checkpoint calls the parts of one layer of its MTP head."""

    prefix: str  # of every tensor that is the layer's own
    embedding_norm: str
    state_norm: str
    projection: str
    block: str
    final_norm: str
    has_experts: bool


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layer_windows: tuple[int | None, ...]  # for each layer, its sliding window, or None for full attention
    max_positions: int
    norm_eps: float
    rope: RopeSpec
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    attention_scale: float | None = None  # the default is 1 / sqrt(head_dim)
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # of what each attention and feed-forward block adds
    logits_scale: float = 1.0
    latent: LatentSpec | None = None
    experts: ExpertSpec | None = None
    mtp_layers: tuple[MtpLayer, ...] = ()  # that the config declares; the checkpoint may lack them
    fp8: Fp8Spec | None = None  # how the checkpoint stores its matrices


@dataclass(frozen=True)
class EagleSpec:
    first_block: str
    vocab_size: int  # of its logits
    has_embedding: bool  # without, it uses the target's, as for the next
    has_lm_head: bool
    has_fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class HeadSpec:
    implementation: str  # "module:class"
    blocks: ModelSpec  # its attention layers; `max_positions` is where it stops drafting
    num_stages: int = 1  # draft d comes from stage d mod this
    taps: tuple[int, ...] = ()  # it reads the states that enter these layers of the target, or else the final one
    eagle: EagleSpec | None = None
