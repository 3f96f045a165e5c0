"""Checks that a draft head was made for its target."""

from collections.abc import Sequence

from ..errors import StartupError
from ..spec import ModelSpec

FOR_THIS_TARGET = "Use a head that was trained for this target."


def check_fit(head: ModelSpec, width: int, target: ModelSpec) -> None:
    """`width` is that of the states that the head reads."""
    if width != target.hidden_size:
        raise StartupError(
            f"the head takes states of width {width}, and the target's hidden_size is {target.hidden_size}. "
            f"{FOR_THIS_TARGET}"
        )
    if head.vocab_size != target.vocab_size:
        raise StartupError(
            f"the head has a vocab_size of {head.vocab_size}, and the target one of {target.vocab_size}. "
            f"{FOR_THIS_TARGET}"
        )


def check_aux_layers(aux_layers: Sequence[int], num_layers: int, key: str) -> None:
    """`key` is the one in its config that gave them."""
    if min(aux_layers) < 0 or max(aux_layers) > num_layers or len(set(aux_layers)) < len(aux_layers):
        raise StartupError(
            f"it reads the states that enter layers {list(aux_layers)}, which are not distinct layers of the target's "
            f"{num_layers}. Use a head that was trained for this target, or correct {key}."
        )
