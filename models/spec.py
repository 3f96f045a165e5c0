"""A model's shape as plain numbers, so that roles without a model need neither torch nor transformers."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .errors import StartupError
from .weights.quantization import QuantizationSpec


@dataclass(frozen=True)
class RopeSpec:
    inverse_frequencies: tuple[float, ...]
    amplitude: float
    is_interleaved: bool = False  # GPT-J style pairs, and not NeoX style halves


class LongRope(NamedTuple):
    """LongRoPE's second set of frequencies."""

    original_max_positions: int  # the first set serves up to this length
    rope: RopeSpec


@dataclass(frozen=True)
class LatentSpec:
    """MLA's sizes. With it, `ModelSpec.head_dim` is the RoPE part of a head."""

    query_rank: int | None
    rank: int
    plain_dim: int  # the part of a query or key without RoPE
    value_dim: int
    query_scale: float = 1.0  # of the normalised low-rank states
    latent_scale: float = 1.0


@dataclass(frozen=True)
class IndexerSpec:
    """DSA's sizes. A row attends only to the `top_k` positions that the indexer scores highest."""

    num_heads: int
    head_dim: int
    top_k: int
    is_interleaved: bool


@dataclass(frozen=True)
class RecurrentSpec:
    layout: Literal["qwen3_next", "qwen3_5", "mamba"]  # the first two follow the gated delta rule
    num_groups: int  # the heads of a group share a query and a key
    num_heads: int
    key_dim: int
    value_dim: int
    num_taps: int  # of the convolution
    has_conv_bias: bool = False
    has_bias: bool = False
    gates_with_silu: bool = True  # the output gate; otherwise a sigmoid

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise ValueError(f"{self.num_heads} recurrent heads do not make {self.num_groups} equal groups")

    @property
    def num_channels(self) -> int:
        return 2 * self.num_groups * self.key_dim + self.num_heads * self.value_dim

    @property
    def num_gates(self) -> int:
        return self.num_heads * (1 if self.layout == "mamba" else 2)


class KVShape(NamedTuple):
    num_kv_heads: int
    head_dim: int


class Sublayer(NamedTuple):
    """Reads the normalised residual and adds to it. The names are the checkpoint's.

    With a `post_norm` and no `norm`, it reads the residual as it is.
    A shortcut is LongCat's MoE: it reads the previous sublayer's input, and adds only at the end of the layer.
    """

    kind: Literal["attention", "recurrent", "dense", "experts", "shortcut"]
    name: str
    norm: str | None
    window: int | None = None
    has_indexer: bool = False  # under DSA, a layer without one reuses the last top-k
    post_norm: str | None = None  # of its output, before that is added
    shares_kv: bool = False  # it has only queries, and reads the KV of the last layer with its window that has its own
    width: int | None = None  # of a dense MLP, if not `intermediate_size`


Layer = tuple[Sublayer, ...]


def usual_layer(prefix: str, window: int | None = None, experts: str | None = None, has_indexer: bool = False) -> Layer:
    """Attention, and then a dense MLP or the MoE of that name."""
    return (
        Sublayer("attention", f"{prefix}.self_attn", f"{prefix}.input_layernorm", window, has_indexer),
        Sublayer(
            "experts" if experts else "dense", f"{prefix}.{experts or 'mlp'}", f"{prefix}.post_attention_layernorm"
        ),
    )


def post_normed_layer(prefix: str, window: int | None = None, has_pre_norms: bool = False) -> Layer:
    """Attention and a dense MLP, each with a norm of its output."""
    first, second = (f"{prefix}.{name}_layernorm" if has_pre_norms else None for name in ("input", "pre_feedforward"))
    return (
        Sublayer("attention", f"{prefix}.self_attn", first, window, post_norm=f"{prefix}.post_attention_layernorm"),
        Sublayer("dense", f"{prefix}.mlp", second, post_norm=f"{prefix}.post_feedforward_layernorm"),
    )


@dataclass(frozen=True)
class ExpertLayout:
    """What a checkpoint calls the tensors of a layer's experts."""

    router: str = "gate.weight"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    router_bias: str | None = None  # added to the logits
    choice_bias: str | None = None
    scales: str | None = None  # a factor of each expert's routing weight
    is_bias_a_row: bool = False
    shared: str = "shared_experts"
    shared_gate: str | None = None


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    per_token: int
    width: int
    layout: ExpertLayout = ExpertLayout()
    shared_width: int = 0
    uses_sigmoid: bool = False
    groups: tuple[int, int] = (1, 1)  # grouped top-k: the number of groups, and how many a token picks from
    normalises: bool = True
    scale: float = 1.0
    num_identities: int = 0  # zero-computation experts, which return their input
    latent_width: int | None = None  # the experts work on a projection of this width
    # gpt-oss's experts: they have biases, their gate and up rows alternate, and their SwiGLU is clamped to this.
    swiglu_limit: float | None = None
    uses_gelu: bool = False  # their gates have tanh-GELU, and not SiLU

    def __post_init__(self) -> None:
        num_groups, kept_groups = self.groups
        size, is_uneven = divmod(self.count + self.num_identities, num_groups)
        if is_uneven or not 0 < self.per_token <= size * min(self.groups) or (kept_groups < num_groups and size < 2):
            raise ValueError(
                f"a token can't take {self.per_token} of {self.count} experts from {kept_groups} of {num_groups} groups"
            )


class MtpLayer(NamedTuple):
    """What a checkpoint calls the parts of one layer of its MTP head."""

    prefix: str  # of every tensor that is the layer's own
    embedding_norm: str
    state_norm: str
    projection: str
    block: Layer
    final_norm: str
    embedding: str | None = None  # None if it uses the target's


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[Layer, ...]
    max_positions: int
    norm_eps: float
    rope: RopeSpec
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    has_fused_projections: bool = False  # the checkpoint holds `qkv_proj` and `gate_up_proj`
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # one norm of all of a row's queries and one of its keys, not one of each head
    norms_values: bool = False  # by head, and without a weight
    full_keys_are_values: bool = False  # layers without a window take their values from `k_proj`, before its norm
    gates_attention: bool = False
    has_sinks: bool = False  # each attention head has a learnt logit that joins its softmax
    gates_mlp: bool = True  # otherwise it has a squared ReLU
    gate_activation: Literal["silu", "gelu_tanh"] = "silu"  # of a dense MLP
    norm_offset: float = 0.0  # added to the norms' weights
    attention_scale: float | None = None  # the default is 1 / sqrt(head_dim)
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the model's dtype, before it multiplies
    update_scale: float = 1.0  # the residual multiplier
    has_layer_scalars: bool = False  # Gemma 4's layers, each of which ends by scaling the residual
    per_layer_width: int = 0  # of the embedding that each of those layers gets
    logits_scale: float = 1.0
    logits_soft_cap: float | None = None
    overflows_float16: bool = False
    sliding_rope: RopeSpec | None = None  # of the layers with a window, if they have their own
    full_kv: KVShape | None = None  # of the layers without a window, if the others have another
    long_rope: LongRope | None = None
    latent: LatentSpec | None = None
    indexer: IndexerSpec | None = None
    recurrent: RecurrentSpec | None = None
    experts: ExpertSpec | None = None
    mtp_layers: tuple[MtpLayer, ...] = ()  # that the config declares; the checkpoint may lack them
    quantization: QuantizationSpec | None = None
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    spare: tuple[str, ...] = ()  # prefixes of extra weights that a checkpoint may have

    def __post_init__(self) -> None:
        is_fp8 = self.quantization is not None and "fp8" in self.quantization.encodings
        if is_fp8 and self.experts and self.experts.swiglu_limit is not None:
            raise StartupError("gpt-oss's experts cannot run in FP8. Use MXFP4 or 16 bits, without quantization.")

    def sublayers(self, kind: str) -> list[Sublayer]:
        return [each for layer in self.layers for each in layer if each.kind == kind]

    def rope_of(self, sublayer: Sublayer) -> RopeSpec:
        return self.sliding_rope if sublayer.window and self.sliding_rope else self.rope

    def by_kv_shape(self) -> list["ModelSpec"]:
        """A spec for each shape of its attention layers."""
        if not self.full_kv:
            return [self]
        heads, dim = self.full_kv
        return [replace(self, full_kv=None), replace(self, num_kv_heads=heads, head_dim=dim, full_kv=None)]

    def kv_shape_index(self, sublayer: Sublayer) -> int:
        return int(self.full_kv is not None and not sublayer.window)

    def for_attention(self, sublayer: Sublayer) -> "ModelSpec":
        """With that layer's `num_kv_heads` and `head_dim`."""
        return self.by_kv_shape()[self.kv_shape_index(sublayer)]

    def kv_owners(self) -> list[int]:
        """For each attention layer, the one whose KV it reads."""
        last: dict[int | None, int] = {}
        owners = []
        for number, each in enumerate(self.sublayers("attention")):
            if not each.shares_kv:
                last[each.window] = number
            owners.append(last[each.window])
        return owners

    @property
    def first_narrow_layer(self) -> int:
        """Once this layer's KV is written, all of a pass's is. From there on, only the rows that sample matter."""
        shared = (number for number, layer in enumerate(self.layers) if layer[0].shares_kv)
        return next(shared, len(self.layers) - 1)

    def for_length(self, max_len: int) -> "ModelSpec":
        """With one set of LongRoPE's frequencies for all sequences, as in vLLM. A switch would outdate cached keys."""
        if not self.long_rope:
            return self
        is_long = max_len > self.long_rope.original_max_positions
        return replace(self, rope=self.long_rope.rope if is_long else self.rope, long_rope=None)

    def check_dtype(self, dtype: str, owner: str) -> None:
        if self.overflows_float16 and dtype == "float16":
            raise StartupError(f"{owner} activations overflow in float16. Set dtype to 'bfloat16' or 'float32'.")

    def with_layers(self, *layers: Layer) -> "ModelSpec":
        """For a head, which has no recurrent state."""
        return replace(self, layers=layers, recurrent=None, full_kv=None)
