"""What the engine needs from a draft head, ours or a plug-in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.attention.metadata import AttentionMetadata, LayerCache
from ..layers.rotary import RopeTables
from ..weights.checkpoint import Weights
from .spec import HeadSpec


class HeadOutput(NamedTuple):
    """Both are [rows, hidden]. Swapping them breaks nothing, and only lowers acceptance."""

    for_logits: Tensor
    fed_back: Tensor


@dataclass(frozen=True)
class HeadContext:
    """What a head is made from. Its functions are the target's, and work only once the head is made."""

    spec: HeadSpec
    weights: Weights
    embed: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]
    lm_head: Callable[[Tensor], Tensor]  # `logits` without their scale and cap
    ropes: RopeTables | None = None  # the target's
    num_positions: int = 1  # of the target

    @property
    def hidden_size(self) -> int:
        return self.spec.blocks.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.spec.blocks.vocab_size

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(name, *shape)


class HeadPass(NamedTuple):
    stage: int  # which of an MTP head's layers runs
    cache: list[LayerCache]
    batch: AttentionMetadata


class DraftHead(ABC):
    # With a reduced vocabulary, the target's id for each column of the logits.
    target_ids: Tensor | None = None

    def __init__(self, context: HeadContext) -> None:
        self.context = context

    def read_target(self, states: Tensor) -> Tensor:
        """Turns the target's states into what `forward` takes."""
        return states

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput | tuple[Tensor, Tensor] | Tensor:
        """Each row has a token, and the state of the position before it."""

    def fill_cache(self, tokens: Tensor, states: Tensor, step: HeadPass) -> None:  # noqa: B027
        """Writes the keys and values that `forward` would, in a head of one layer. A plug-in has none."""

    def logits(self, states: Tensor) -> Tensor:
        return self.context.logits(states)


def run_head(head: DraftHead, tokens: Tensor, states: Tensor, step: HeadPass) -> HeadOutput:
    """Calls `forward`, and checks its result, so that the rest of the engine knows one kind."""
    result = head.forward(tokens, states, step)
    parts = tuple(result) if isinstance(result, tuple | list) else (result, result)
    found = [(tuple(part.shape), part.dtype) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    wanted = (tuple(states.shape), states.dtype)
    if found != [wanted] * 2:
        raise TypeError(f"{type(head).__name__}.forward must return one tensor or a pair, each {wanted}, not {found}")
    return HeadOutput(*parts)
