"""How a block drafter's config becomes a `BlockHeadSpec`, in the layouts of z-lab, DeepSpec and speculators."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import Qwen3Config

from ...errors import StartupError
from ...families.config_spellings import make_config
from ...families.dense import layer_windows
from ...families.registry import describe
from ...spec import ModelSpec, usual_layer
from ..fit import FOR_THIS_TARGET, check_aux_layers, check_fit
from ..spec import BlockHeadSpec, BlockMask, ConvolutionSpec, MarkovSpec, SelectorSpec

SPECULATORS_KEY = "speculators_model_type"
METHODS = {"dflash": "dflash", "dflash2": "dflash", "dspark": "dspark"}
_ARCHITECTURES = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2", "Qwen3DSparkModel": "dspark"}
_LAYERS = "transformer_layer_config"
# speculators leaves out of its config what has these values.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {"block_size": 8},
    "dflash2": {"block_size": 8, "sliding_window_non_causal": True},
    "dspark": {"block_size": 8, "markov_rank": 256, "enable_confidence_head": True},
}


class _Settings(BaseModel):
    block_size: int = Field(default=16, ge=1)
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: PositiveInt | None = None
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None
    sliding_window_non_causal: bool = False
    attention_sink_bias: bool = False
    add_swa_attention_sink_bias: bool = False
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    dspark_draft_topk: PositiveInt | None = None
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16


def block_kind(settings: dict[str, Any]) -> str | None:
    """One of `METHODS`, if the config is a block drafter's."""
    if SPECULATORS_KEY in settings:
        return settings[SPECULATORS_KEY] if settings[SPECULATORS_KEY] in METHODS else None
    names = settings.get("architectures") or ()
    # DeepSeek-V4's head has this name too.
    if "DSparkDraftModel" in names and settings.get("model_type") == "qwen3":
        return "dspark"
    return next((kind for name, kind in _ARCHITECTURES.items() if name in names), None)


def describe_block_head(
    settings: dict[str, Any], tensors: Collection[str], target: ModelSpec, depth: int | None, top_k: int | None
) -> BlockHeadSpec:
    """`tensors` is empty where no checkpoint is read. Without `depth`, it drafts as many as its block holds."""
    kind, is_speculators = block_kind(settings), SPECULATORS_KEY in settings
    if kind is None:
        raise StartupError(
            f"its config.json has no {SPECULATORS_KEY} of {', '.join(METHODS)}, and none of the architectures "
            f"{', '.join(_ARCHITECTURES)}. Name a block drafter, or remove method."
        )
    given = {key: each for key, each in (settings | (settings.get("dflash_config") or {})).items() if each is not None}
    defaults = {"sample_from_anchor": kind == "dspark"} | (_SPECULATORS_DEFAULTS[kind] if is_speculators else {})
    own = _Settings.model_validate(defaults | given)
    blocks = _describe_blocks(settings, own, target)
    _check_target(own, blocks, target)
    vocab_size, can_borrow = own.draft_vocab_size or target.vocab_size, blocks.hidden_size == target.hidden_size
    markov = MarkovSpec(own.markov_head_type, own.markov_rank, top_k or own.dspark_draft_topk)
    spec = BlockHeadSpec(
        implementation=f"{__package__}.head:BlockHead",
        blocks=blocks,
        aux_layers=_aux_layers(own, is_speculators, len(blocks.layers), len(target.layers)),
        num_drafts=_num_drafts(own, depth),
        samples_from_anchor=own.sample_from_anchor,
        mask_token_id=own.mask_token_id,
        masks=tuple(_mask(own, is_speculators, bool(each.window)) for each in blocks.sublayers("attention")),
        target_width=target.hidden_size,
        draft_vocab_size=vocab_size,
        has_embedding="embed_tokens.weight" in tensors or not can_borrow,
        has_lm_head="lm_head.weight" in tensors or not can_borrow or vocab_size < target.vocab_size,
        markov=markov if own.markov_rank else None,
    )
    if top_k and not spec.markov:
        raise StartupError("dspark_draft_topk limits a Markov head's bias, and this head has none. Remove it.")
    if own.enable_confidence_head:
        reads_markov = spec.markov and own.confidence_head_with_markov
        spec = replace(spec, confidence_inputs="states and markov" if reads_markov else "states")
    if kind == "dflash2":
        spec = _with_dflash2_parts(spec, own)
    if (chain := spec.selector or spec.markov) and (chain.top_k or 0) > vocab_size:
        key = "selector_top_k" if spec.selector else "dspark_draft_topk"
        raise StartupError(f"{key} is {chain.top_k}, above the head's {vocab_size} tokens. Lower it.")
    return spec


def _with_dflash2_parts(spec: BlockHeadSpec, own: _Settings) -> BlockHeadSpec:
    if spec.blocks.hidden_size % own.conv_group_size:
        raise StartupError("conv_group_size must divide hidden_size. Correct config.json.")
    convolution = ConvolutionSpec(own.conv_kernel_size, own.conv_group_size)
    return replace(spec, convolution=convolution, selector=SelectorSpec(own.selector_rank, own.selector_top_k))


def _describe_blocks(settings: dict[str, Any], own: _Settings, target: ModelSpec) -> ModelSpec:
    """Its layers are Qwen3's, whatever family its config names."""
    sizes = {"quantization_config": settings.get("quantization_config")} | settings.get(_LAYERS, settings)
    if sizes.get("model_type", "qwen3") != "qwen3" and not sizes.get("head_dim"):
        sizes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    if "sliding_attention" in (ropes := sizes.get("rope_parameters") or {}):
        sizes["rope_parameters"] = ropes["sliding_attention"]
    kinds, window = sizes.get("layer_types") or (), own.swa_window_size or sizes.get("sliding_window")
    all_slide = own.use_swa and "sliding_attention" not in kinds
    if not window and (all_slide or "sliding_attention" in kinds):
        raise StartupError("it has sliding-attention layers, but no sliding_window. Correct config.json.")
    sizes |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "is_causal": None}
    config = make_config(Qwen3Config, sizes | {"use_sliding_window": False})
    config.sliding_window = window
    windows = (window,) * config.num_hidden_layers if all_slide else layer_windows(config)
    scale, cap = own.output_multiplier, own.final_logit_softcapping or None
    if _LAYERS in settings:
        # speculators trains on the target's logits as they are before its scale and cap.
        scale, cap = scale * target.logits_scale, cap or target.logits_soft_cap
    return replace(
        describe(config),
        layers=tuple(usual_layer(f"layers.{number}", each) for number, each in enumerate(windows)),
        has_sinks=own.attention_sink_bias or own.add_swa_attention_sink_bias,
        embedding_scale=own.input_embedding_scale,
        logits_scale=scale,
        logits_soft_cap=cap,
    )


def _check_target(own: _Settings, blocks: ModelSpec, target: ModelSpec) -> None:
    check_fit(blocks, own.target_hidden_size or blocks.hidden_size, target)
    if own.num_target_layers not in (None, len(target.layers)):
        raise StartupError(
            f"its num_target_layers is {own.num_target_layers}, and the target has {len(target.layers)} layers. "
            f"{FOR_THIS_TARGET}"
        )
    if own.mask_token_id >= target.vocab_size or (own.draft_vocab_size or 0) > target.vocab_size:
        key = "mask_token_id" if own.mask_token_id >= target.vocab_size else "draft_vocab_size"
        raise StartupError(f"{key} is {getattr(own, key)}, beyond the target's vocabulary. Correct config.json.")


def _num_drafts(own: _Settings, depth: int | None) -> int:
    most = own.block_size - (not own.sample_from_anchor)
    if not most:
        raise StartupError("a block_size of 1 holds only the anchor, and no draft. Correct config.json.")
    if (depth or 0) > most:
        raise StartupError(
            f"num_speculative_tokens is {depth}, but its block of {own.block_size} rows holds {most} drafts. "
            "Lower it, or remove it."
        )
    return depth or most


def _aux_layers(own: _Settings, is_speculators: bool, num_layers: int, num_target_layers: int) -> tuple[int, ...]:
    """In the order of `fc`'s inputs. speculators names the layer that a state enters, and the others the one before."""
    key = "aux_hidden_state_layer_ids" if is_speculators else "target_layer_ids"
    if not (ids := getattr(own, key)):
        if is_speculators or not own.num_target_layers:
            raise StartupError(f"it does not say which of the target's layers it reads. Add {key} to config.json.")
        # z-lab's default: one for each of its own layers, evenly from the second to the third last.
        steps = range(num_layers) if num_layers > 1 else ()
        ids = [round(1 + each * (num_target_layers - 4) / (num_layers - 1)) for each in steps]
        ids = ids or [num_target_layers // 2]
    aux_layers = tuple(each + (not is_speculators) for each in ids)
    check_aux_layers(aux_layers, num_target_layers, key)
    return aux_layers


def _mask(own: _Settings, is_speculators: bool, slides: bool) -> BlockMask:
    if is_speculators:
        return BlockMask(is_causal=slides and not own.sliding_window_non_causal, has_fixed_window=slides)
    is_causal = next(each for each in (own.is_causal, own.causal, slides) if each is not None)
    return BlockMask(is_causal, has_fixed_window=False)
