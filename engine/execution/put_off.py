"""Rows whose keys and values a head has yet to write. On a CPU, that takes about as long for many as for one."""

from collections.abc import Sequence

import torch

from ...kernels.head_rows import TargetRows
from ...kernels.limits import ON_DEVICE
from ..config.resolved import EngineConfig
from .staging import Feed

# Well within the recent tokens that the device keeps, where these rows find theirs.
_MOST_ROWS = 32


class PutOffRows:
    """Holds steps of the same requests only: once one has left, its blocks may go to another."""

    def __init__(self, config: EngineConfig) -> None:
        # A transfer writes blocks between steps, and a replaced rank would not have the rows that its peers do.
        is_alone = not (config.layout.has_collectives or config.options.kv_transfer_config)
        can_wait = is_alone and config.device == "cpu" and not config.graph_sizes
        self._most_rows = min(_MOST_ROWS, config.max_batch_rows) * can_wait
        self._steps: list[tuple[Sequence[Feed], TargetRows]] = []

    def __bool__(self) -> bool:
        return bool(self._steps)

    def keep(self, feeds: Sequence[Feed], rows: TargetRows) -> bool:
        """Whether the step was put off. One with drafts is not: a rejected row shares its cell with a later one."""
        if not 0 < len(feeds) * (len(self._steps) + 1) <= self._most_rows:
            return False
        if any(feed.start != ON_DEVICE or len(feed.token_ids) > 1 for feed in feeds):
            return False
        if self._steps and [feed.slot for feed in feeds] != [feed.slot for feed in self._steps[0][0]]:
            return False
        self._steps.append((feeds, TargetRows._make(map(torch.clone, rows))))
        return True

    def take(self) -> tuple[list[Feed], TargetRows]:
        steps, self._steps = self._steps, []
        fields = zip(*(rows for _, rows in steps), strict=True)
        return [feed for feeds, _ in steps for feed in feeds], TargetRows._make(map(torch.cat, fields))
