"""Where a tensor is in a checkpoint. Weights that are published in two forms are mapped to one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import StartupError

# A slice for each leading axis of a tensor.
Part = tuple[slice, ...]
ALL = slice(None)

_BODY = re.compile(r"^(model\.language_model|backbone)\.")
_STACK = re.compile(r"(.+)\.(?:(experts\.gate_up_proj|input_linear\.weight)|experts\.down_proj|output_linear\.weight)")


class Stored(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    in_stack: tuple[int, int] | None = None  # in stacked experts: the expert, and the matrix's first row

    def place_of(self, part: Part) -> tuple[int | slice, ...]:
        if self.in_stack is None:
            return part
        (expert, first), rows = self.in_stack, range(self.shape[0])[part[0] if part else ALL]
        return expert, slice(first + rows.start, first + rows.stop), *part[1:]


def by_usual_names(stored: Stored) -> Iterator[tuple[str, Stored]]:
    """Our names: the backbone is `model`, and each expert has its own matrices."""
    name, shape = _BODY.sub("model.", stored.key), stored.shape
    if len(shape) != 3 or not (match := _STACK.fullmatch(name)):
        yield name, stored
        return
    if stored.dtype.startswith("F8"):
        raise StartupError(f"weight {stored.key} stacks experts in FP8. Use a checkpoint with a matrix for each.")
    matrices = ("gate_proj", "up_proj") if match[2] else ("down_proj",)
    rows, odd = divmod(shape[1], len(matrices))
    for expert in range(shape[0]):
        for place, matrix in enumerate(matrices):
            own = stored._replace(shape=(rows + odd * place, shape[2]), in_stack=(expert, place * rows))
            yield f"{match[1]}.experts.{expert}.{matrix}.weight", own
