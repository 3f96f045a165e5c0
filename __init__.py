"""The offline API, under vLLM's names. Each is imported at its first use, since every process imports this file."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine.llm import LLM as LLM
    from .engine.llm import cleanup_dist_env_and_memory as cleanup_dist_env_and_memory
    from .engine.offline.arguments import EngineArgs as EngineArgs
    from .engine.offline.arguments import FlexibleArgumentParser as FlexibleArgumentParser
    from .engine.offline.inputs import PromptType as PromptType
    from .engine.offline.inputs import TextPrompt as TextPrompt
    from .engine.offline.inputs import TokensPrompt as TokensPrompt
    from .engine.offline.outputs import CompletionOutput as CompletionOutput
    from .engine.offline.outputs import RequestOutput as RequestOutput
    from .engine.offline.params import SamplingParams as SamplingParams
    from .engine.offline.params import StructuredOutputsParams as StructuredOutputsParams
    from .engine.offline.snapshot import Counter as Counter
    from .engine.offline.snapshot import Gauge as Gauge
    from .engine.offline.snapshot import Histogram as Histogram
    from .engine.offline.snapshot import Metric as Metric
    from .engine.offline.snapshot import Vector as Vector
    from .engine.requests.errors import GenerationError as GenerationError
    from .engine.requests.errors import RequestError as RequestError
    from .engine.text.logprobs import Logprob as Logprob
    from .models.errors import StartupError as StartupError

_NAMES = {
    ".engine.llm": ("LLM", "cleanup_dist_env_and_memory"),
    ".engine.offline.arguments": ("EngineArgs", "FlexibleArgumentParser"),
    ".engine.offline.inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
    ".engine.offline.outputs": ("CompletionOutput", "RequestOutput"),
    ".engine.offline.params": ("SamplingParams", "StructuredOutputsParams"),
    ".engine.offline.snapshot": ("Counter", "Gauge", "Histogram", "Metric", "Vector"),
    ".engine.requests.errors": ("GenerationError", "RequestError"),
    ".engine.text.logprobs": ("Logprob",),
    ".models.errors": ("StartupError",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)

# OpenMP's idle threads would spin, and on a busy CPU keep the others from their work. It reads this when torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
