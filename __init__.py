"""The offline API, under vLLM's names. Each is imported at its first use, since every process imports this file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine import LLM, GenerationError, RequestError, SamplingParams, StartupError

__all__ = ["LLM", "GenerationError", "RequestError", "SamplingParams", "StartupError"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(".engine", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
