"""The offline API, and the bases of drafter plug-ins. Everything not named in `__all__` is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..models.errors import StartupError
from .requests.errors import GenerationError, RequestError

if TYPE_CHECKING:
    from ..models.heads.head import DraftHead, HeadOutput
    from .drafting.plugin import TokenDrafter
    from .llm import LLM
    from .offline.params import SamplingParams

__all__ = [
    "LLM",
    "DraftHead",
    "GenerationError",
    "HeadOutput",
    "RequestError",
    "SamplingParams",
    "StartupError",
    "TokenDrafter",
]

# Imported on demand, because the scheduler and verifier import this package and should not pay for torch.
_MODULES = {
    "LLM": ".llm",
    "DraftHead": "..models.heads.head",
    "HeadOutput": "..models.heads.head",
    "SamplingParams": ".offline.params",
    "TokenDrafter": ".drafting.plugin",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
