"""Reads the models' descriptions and settles every default. What can fail before a weight is read fails here."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ...models.decoder import open_weights
from ...models.errors import StartupError
from ...models.families import describe, find_family
from ...models.spec import ModelSpec
from ...models.weights import INDEX_FILE, SINGLE_FILE, shard_names
from ..text.prompts import PromptEncoder, load_tokenizer
from ..text.reasoning import find_markers, keep_markers_in_text
from .generation import read_generation_defaults
from .hub import DESCRIPTION_FILES, fetch, first_line, read_json
from .options import Options, SpeculativeOptions
from .resolved import EngineConfig, ModelSource

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64))


def resolve(options: Options) -> EngineConfig:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("device is 'cuda', but torch sees no GPU. Install a CUDA build of torch, or use 'cpu'.")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    folder = fetch(options.model, options.revision, options.download_dir, DESCRIPTION_FILES)
    model_config, spec = _read_model(options, options.model, folder, options.hf_overrides)
    max_len = options.max_model_len or spec.max_positions
    if max_len > spec.max_positions:
        raise StartupError(
            f"max_model_len is {max_len}, but {options.model} has {spec.max_positions} positions. "
            "Lower it, or give the model a RoPE scaling through hf_overrides."
        )
    tokenizer = PromptEncoder(options).tokenizer
    speculation = options.speculative_config
    draft = _resolve_draft(options, speculation, spec, tokenizer, max_len) if speculation else None

    max_batch_rows = options.max_num_batched_tokens or (8192 if on_gpu else 1024)
    depth = speculation.num_speculative_tokens if speculation else 0
    most_graph_rows = min(max_batch_rows, options.max_num_seqs * (depth + 1), _GRAPH_SIZES[-1])
    graph_sizes = (*(size for size in _GRAPH_SIZES if size < most_graph_rows), most_graph_rows)
    run_ahead = on_gpu if options.async_scheduling is None else options.async_scheduling
    markers = find_markers(options, tokenizer.backend_tokenizer, spec.vocab_size)
    defaults = read_generation_defaults(options, folder)
    return EngineConfig(
        options=options,
        target=ModelSource(spec, _fetch_weights(options, options.model, options.revision, folder, spec), max_len),
        draft=draft,
        device="cuda" if on_gpu else "cpu",
        dtype=_choose_dtype(options, model_config, on_gpu),
        max_batch_rows=max_batch_rows,
        steps_in_flight=2 if run_ahead else 1,
        graph_sizes=graph_sizes if on_gpu and not options.enforce_eager else (),
        eos_token_ids=_eos_token_ids(folder, model_config, tokenizer),
        tokenizer_json=keep_markers_in_text(tokenizer.backend_tokenizer.to_str(), markers),
        sampling_defaults=defaults.sampling,
        default_max_tokens=defaults.max_tokens,
        most_output_tokens=defaults.max_tokens if defaults.is_limit else None,
        thinking_markers=markers,
    )


def _read_model(options: Options, name: str, folder: Path, overrides: dict[str, Any]) -> tuple[Any, ModelSpec]:
    settings = {**read_json(folder / "config.json"), **overrides}
    try:
        find_family(settings.get("architectures"))
        stored = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        for key in overrides:
            if not hasattr(stored, key) and key not in ("rope_theta", "head_dim"):
                raise StartupError(f"hf_overrides sets {key!r}, which its config does not have. Remove or respell it.")
        model_config = type(stored).from_dict(_with_rope_overrides(settings, overrides, stored))
        return model_config, describe(model_config)
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from None
    except Exception as error:  # transformers' validators raise many kinds
        raise StartupError(f"{name} has an invalid config ({first_line(error)}). Correct config.json.") from None


def _with_rope_overrides(settings: dict[str, Any], overrides: dict[str, Any], stored: Any) -> dict[str, Any]:
    """RoPE has an old and a new spelling, and an override in either must win over a file in either."""
    rope = dict(overrides.get("rope_parameters") or overrides.get("rope_scaling") or stored.rope_parameters)
    rope["rope_theta"] = overrides.get("rope_theta") or rope.get("rope_theta") or stored.rope_parameters["rope_theta"]
    others = {key: value for key, value in settings.items() if key not in ("rope_scaling", "rope_theta")}
    return {**others, "rope_parameters": rope}


def _fetch_weights(options: Options, name: str, revision: str | None, folder: Path, spec: ModelSpec) -> Path | None:
    if options.load_format == "dummy":
        return None
    files = shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
    folder = fetch(name, revision, options.download_dir, files)
    open_weights(spec, folder, torch.float32, torch.device("meta"))
    return folder


def _resolve_draft(
    options: Options, speculation: SpeculativeOptions, target: ModelSpec, tokenizer: Any, max_len: int
) -> ModelSource | None:
    name = speculation.model
    if name is None:
        return None
    folder = fetch(name, speculation.revision, options.download_dir, DESCRIPTION_FILES)
    _, spec = _read_model(options, name, folder, {})
    mend = "Choose a draft model that shares the target's tokenizer, or use method 'ngram'."
    if spec.vocab_size != target.vocab_size:
        raise StartupError(
            f"the draft model {name} has a vocabulary of {spec.vocab_size} tokens, and the target one of "
            f"{target.vocab_size}. {mend}"
        )
    if any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        # Added tokens are left out: a base model and its chat version often name the same spare ids differently.
        ours, theirs = (
            each.backend_tokenizer.get_vocab(with_added_tokens=False)
            for each in (tokenizer, load_tokenizer(options, name, speculation.revision))
        )
        if ours != theirs:
            raise StartupError(f"the draft model {name} has another vocabulary than the target. {mend}")
    draft_len = min(max_len, spec.max_positions, speculation.max_model_len or max_len)
    return ModelSource(spec, _fetch_weights(options, name, speculation.revision, folder, spec), draft_len)


def _choose_dtype(options: Options, model_config: Any, on_gpu: bool) -> str:
    if options.dtype != "auto":
        return options.dtype
    if not on_gpu:
        return "float32"
    return "float16" if model_config.dtype == torch.float16 else "bfloat16"


def _eos_token_ids(folder: Path, model_config: Any, tokenizer: Any) -> frozenset[int]:
    path = folder / "generation_config.json"
    declared = (read_json(path) if path.exists() else {}).get("eos_token_id", model_config.eos_token_id)
    candidates = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in candidates if token is not None)
