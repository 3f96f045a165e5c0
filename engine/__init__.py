"""The offline API. Everything not named in `__all__` is private."""

from typing import TYPE_CHECKING, Any

from ..models.errors import StartupError
from .requests.errors import GenerationError, RequestError
from .requests.params import SamplingParams

if TYPE_CHECKING:
    from .llm import LLM

__all__ = ["LLM", "GenerationError", "RequestError", "SamplingParams", "StartupError"]


def __getattr__(name: str) -> Any:
    # On demand, because the scheduler and verifier import this package and should not pay for torch.
    if name == "LLM":
        from .llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
