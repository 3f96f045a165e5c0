"""The line that ends a start. Scripts wait for its first words, and take the address after them."""

from ...engine.config.engine_config import EngineConfig


def _describe_drafter(config: EngineConfig) -> str:
    if not config.num_speculative_tokens:
        return "no drafter"
    speculation = config.speculation
    has_own_files = speculation.model and (config.draft or config.head)
    source = f" {speculation.model!r}" if has_own_files else ""
    source = f" in training at {config.training.options.output_directory!r}" if config.training else source
    lookup = f" + {speculation.lookup}" if speculation.lookup else ""
    return f"drafter {config.draft_method}{source}{lookup} (up to {config.num_speculative_tokens} tokens)"


def describe_engine(config: EngineConfig, num_blocks: int) -> str:
    kv_tokens = config.cache.capacity_tokens(num_blocks, config.max_model_len) * config.layout.dp_size
    model = f"model {config.model_name!r} on {config.device} in {config.dtype}"
    return f"{model}, {_describe_drafter(config)}, KV cache for {kv_tokens:,} tokens"


def announcement(url: str, engine: str) -> str:
    return f"Outrider is serving at {url}/v1 with {engine}."
