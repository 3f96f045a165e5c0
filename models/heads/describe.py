"""How a head's config, and the names of its tensors, become a `HeadSpec`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt
from transformers import CONFIG_MAPPING

from ..errors import StartupError
from ..families.config_keys import require
from ..families.config_spellings import config_class, make_config
from ..families.dense import logit_scale
from ..families.registry import describe
from ..spec import ModelSpec, Sublayer, usual_layer
from .block.describe import METHODS, SPECULATORS_KEY, block_kind
from .fit import check_aux_layers, check_fit
from .spec import AssistantSpec, EagleSpec, HeadSpec

_EAGLE_BLOCKS = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_EAGLE3_BLOCKS = _EAGLE_BLOCKS | dict.fromkeys(("deepseek_v3", "kimi_k2"), "DeepseekV3ForCausalLM")
_ASSISTANTS = {"gemma4_assistant": "Gemma4ForCausalLM", "gemma4_unified_assistant": "Gemma4UnifiedForCausalLM"}
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


class _Eagle3Settings(BaseModel):
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_aux_hidden_states: PositiveInt | None = None
    num_aux_layers: PositiveInt | None = None
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def is_assistant(settings: dict[str, Any]) -> bool:
    return settings.get("model_type") in _ASSISTANTS


def declared_method(settings: dict[str, Any]) -> str | None:
    """The kind of head that a config.json shows itself to be. That of a first EAGLE may look like a Llama's."""
    architectures = str(settings.get("architectures")).lower()
    if is_assistant(settings):
        return "mtp"
    if kind := block_kind(settings):
        return METHODS[kind]
    if SPECULATORS_KEY in settings:
        if settings[SPECULATORS_KEY] != "eagle3":
            known = ", ".join(["eagle3", *METHODS])
            raise StartupError(
                f"{SPECULATORS_KEY} {settings[SPECULATORS_KEY]!r} is not supported. Use one of: {known}."
            )
        return "eagle3"
    if "draft_vocab_size" in settings or "eagle3" in architectures:
        return "eagle3"
    return "eagle" if "eagle" in architectures else None


def describe_mtp(owner: ModelSpec, target: ModelSpec, depth: int) -> HeadSpec:
    """`owner` is the model whose checkpoint holds the head."""
    if owner.has_layer_scalars:
        raise StartupError("Gemma 4's MTP head is published apart. Name its assistant in speculative_config.model.")
    if not owner.mtp_layers:
        raise StartupError(
            "its config declares no MTP head (num_nextn_predict_layers). Use a checkpoint that has one, or another "
            "method."
        )
    check_fit(owner, owner.hidden_size, target)
    layers = owner.mtp_layers[:depth]
    kinds = [each.kind for each in layers[0].block]
    if kinds[:1] != ["attention"] or {"attention", "recurrent"} & {*kinds[1:]}:
        raise StartupError(f"an MTP head of {kinds} is not supported, only one attention first. Use another method.")
    blocks = replace(owner.with_layers(*(layer.block for layer in layers)), mtp_layers=layers)
    return HeadSpec(f"{__package__}.mtp:MtpHead", blocks, num_stages=len(layers))


def describe_assistant(settings: dict[str, Any], target: ModelSpec) -> HeadSpec:
    config = make_config(CONFIG_MAPPING[settings["model_type"]], settings)
    text = config.text_config
    text.architectures, text.quantization_config = [_ASSISTANTS[config.model_type]], settings.get("quantization_config")
    blocks = replace(describe(text), tied_embeddings=config.tie_word_embeddings)
    check_fit(blocks, config.backbone_hidden_size, target)
    clusters = (config.num_centroids, config.centroid_intermediate_top_k) if config.use_ordered_embeddings else (0, 0)
    if config.use_ordered_embeddings and (not 0 < clusters[1] <= clusters[0] or blocks.vocab_size % clusters[0]):
        raise StartupError(
            "num_centroids must divide vocab_size, and be at least centroid_intermediate_top_k. Correct config.json."
        )
    layers = tuple(_queried_layer(blocks, each, target) for each in blocks.sublayers("attention"))
    return AssistantSpec(
        f"{__package__}.assistant:AssistantHead",
        blocks,
        target_width=target.hidden_size,
        target_layers=layers,
        num_clusters=clusters[0],
        kept_clusters=clusters[1],
    )


def _queried_layer(blocks: ModelSpec, layer: Sublayer, target: ModelSpec) -> int:
    """The target's last attention layer of the same type. One that shares its KV stands for the layer that has it."""
    kind, advice = "sliding" if layer.window else "full", "Use the assistant that was trained for this target."
    found = [each for each in enumerate(target.sublayers("attention")) if bool(each[1].window) == bool(layer.window)]
    if not (target.has_layer_scalars and found):
        raise StartupError(f"the assistant needs a Gemma 4 with {kind}-attention layers as its target. {advice}")
    number, theirs = found[-1]
    needed, given = (
        f"{spec.num_kv_heads} KV heads of {spec.head_dim}" + (f" in a window of {own.window}" if own.window else "")
        for spec, own in ((blocks.for_attention(layer), layer), (target.for_attention(theirs), theirs))
    )
    if needed != given:
        raise StartupError(
            f"the assistant's {kind}-attention layers read {needed}, and the target has {given}. {advice}"
        )
    return number


def describe_eagle(settings: dict[str, Any], tensors: Collection[str], target: ModelSpec) -> HeadSpec:
    blocks = _eagle_blocks(settings, _EAGLE_BLOCKS, "layers.0")
    check_fit(blocks, blocks.hidden_size, target)
    own = EagleSpec(
        first_block="layers.0",
        vocab_size=target.vocab_size,
        has_embedding="embed_tokens.weight" in tensors,
        has_lm_head="lm_head.weight" in tensors,
        target_width=target.hidden_size,
        has_fc_bias="fc.bias" in tensors,
    )
    return HeadSpec(f"{__package__}.eagle:EagleHead", _with_own_scale(blocks, own, target), eagle=own)


def _with_own_scale(blocks: ModelSpec, own: EagleSpec, target: ModelSpec) -> ModelSpec:
    """A head that uses the target's LM head gets the target's logit scale with it."""
    if own.has_lm_head or blocks.logits_scale == 1:
        return blocks
    return replace(blocks, logits_scale=blocks.logits_scale / target.logits_scale)


def describe_eagle3(settings: dict[str, Any], tensors: Collection[str], target: ModelSpec) -> HeadSpec:
    """`tensors` is empty where no checkpoint is read."""
    is_speculators = SPECULATORS_KEY in settings
    outer = {"quantization_config": settings.get("quantization_config")}
    first = "midlayer" if any(name.startswith("midlayer.") for name in tensors) else "layers.0"
    block_settings = outer | settings["transformer_layer_config"] if is_speculators else settings
    blocks = _eagle_blocks(block_settings, _EAGLE3_BLOCKS, first)
    nested = settings.get("eagle_config") or {}
    # vLLM looks for these two under `eagle_config` first.
    inner = {key: nested[key] for key in ("norm_before_fc", "use_aux_hidden_state") if key in nested}
    requested = _Eagle3Settings.model_validate({"norm_before_residual": is_speculators, **nested, **settings, **inner})
    check_fit(blocks, requested.target_hidden_size or blocks.hidden_size, target)
    if not requested.use_aux_hidden_state:
        raise StartupError("use_aux_hidden_state is false, which is not supported. Use a head that reads inner states.")
    if requested.norm_before_fc and requested.fc_norm:
        raise StartupError("norm_before_fc and fc_norm exclude each other. Correct config.json.")
    vocab_size = requested.draft_vocab_size or target.vocab_size
    if vocab_size > target.vocab_size:
        raise StartupError(f"draft_vocab_size is {vocab_size}, above the target's vocabulary. Correct config.json.")

    aux_layers = _aux_layers(settings, nested, len(target.layers))
    require(requested, num_aux_hidden_states=len(aux_layers), num_aux_layers=len(aux_layers))
    # A head of another width cannot borrow the target's matrices.
    can_borrow = blocks.hidden_size == target.hidden_size
    own = EagleSpec(
        first_block=first,
        vocab_size=vocab_size,
        has_embedding="embed_tokens.weight" in tensors or not can_borrow,
        has_lm_head="lm_head.weight" in tensors or not (can_borrow and tensors),
        target_width=target.hidden_size,
        **requested.model_dump(include={"norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"}),
    )
    blocks = _with_own_scale(blocks, own, target)
    return HeadSpec(f"{__package__}.eagle:Eagle3Head", blocks, aux_layers=tuple(aux_layers), eagle=own)


def _aux_layers(settings: dict[str, Any], nested: dict[str, Any], num_layers: int) -> list[int]:
    """The auxiliary layers. Some keys, SGLang's last one too, name the layer that a state leaves, so add one."""
    spellings = [
        (settings, _AUX_LAYERS_KEY, 0),
        (settings, "target_layer_ids", 1),
        (nested, "layer_ids", 0),
        (nested, _AUX_LAYERS_KEY, 1),
    ]
    given = [(key, place[key], shift) for place, key, shift in spellings if place.get(key)]
    key, ids, shift = given[0] if given else (_AUX_LAYERS_KEY, [2, num_layers // 2, num_layers - 3], 0)
    if not isinstance(ids, list) or not all(isinstance(each, int) for each in ids):
        raise StartupError(f"{key} must be a list of layer numbers. Correct config.json.")
    aux_layers = sorted(each + shift for each in ids)
    check_aux_layers(aux_layers, num_layers, key)
    return aux_layers


def describe_plugin(implementation: str, target: ModelSpec) -> HeadSpec:
    return HeadSpec(implementation, replace(target.with_layers(), mtp_layers=()))


def _eagle_blocks(settings: dict[str, Any], families: dict[str, str], first: str) -> ModelSpec:
    kind = settings.get("model_type", "llama")
    if kind not in families:
        raise StartupError(f"a head of model_type {kind!r} is not supported. Use one of: {', '.join(families)}.")
    # A head's config often copies a `sliding_window` that it does not use, and its `bias` is that of `fc`.
    uses_window = bool(settings.get("layer_types") or settings.get("use_sliding_window"))
    own = {"architectures": [families[kind]], "use_sliding_window": uses_window, "bias": False}
    config = make_config(config_class(families[kind], kind), settings | own)
    # Its blocks are dense, whatever its family's defaults are.
    blocks = replace(describe(config), logits_scale=logit_scale(config), experts=None, mtp_layers=())
    windows = [each.window for each in blocks.sublayers("attention")]
    return blocks.with_layers(*(usual_layer(f"layers.{i}" if i else first, each) for i, each in enumerate(windows)))
