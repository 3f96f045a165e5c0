"""The shared memory through which a DP group's first rank hands its rows to the trainer.

The rank never waits for the trainer. A reader that falls behind loses rows, and notices.
"""

import mmap
import os
import weakref

import numpy as np
import torch

from ....models.heads.trainable.settings import WINDOW
from ...config.engine_config import EngineConfig

# Counts since the rank's start: rows that it has begun to write, rows that are complete, and the same for steps.
ROWS_BEGUN, ROWS_ENDED, STEPS_BEGUN, STEPS_ENDED = range(4)
# Whether the rank is inside a pass. On a CPU one can take seconds, in which no count moves.
IS_IN_PASS = 4
# The one count that the trainer writes. It is odd while the trainer works on a rank's device.
TRAINER_TURNS = 5
NO_RUN, IN_PROMPT = -1, -1.0
ROW = np.dtype([("run", "i8"), ("step", "i8"), ("next_token", "i4"), ("temperature", "f4")])
_HEADER_BYTES = 4096
# Two steps can be in flight, one is lost where the ring wraps, and one lets the reader lag.
_RING_STEPS, _MIN_ROWS = 4, 8192


class Ring:
    def __init__(self, config: EngineConfig, path: str | None = None) -> None:
        """Makes the memory, or opens another process's by its `path`."""
        assert config.head is not None and config.training is not None
        step_rows = min(config.max_batch_rows, config.training.options.max_recorded_requests * WINDOW)
        self.size = size = max(_MIN_ROWS, _RING_STEPS * step_rows)
        # A request that has had no row for this many steps has ended. Under DP+EP its group may sit some out.
        self.silent_steps = 8 * config.layout.pp_size
        dtype, width = getattr(torch, config.dtype), config.target.spec.hidden_size
        widths = (len(config.head.spec.aux_layers) * width, width)
        sizes_bytes = [_HEADER_BYTES, *(size * each * dtype.itemsize for each in widths), size * ROW.itemsize]
        # It has no name in any folder, so no prompt reaches a disk.
        descriptor = os.open(path, os.O_RDWR) if path else os.memfd_create("outrider-training")
        weakref.finalize(self, os.close, descriptor)
        if not path:
            os.ftruncate(descriptor, sum(sizes_bytes))
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.memory = torch.frombuffer(mmap.mmap(descriptor, sum(sizes_bytes)), dtype=torch.uint8)
        header, aux_states, final_states, rows = self.memory.split(sizes_bytes)
        self.header, self.rows = header.numpy().view(np.int64), rows.numpy().view(ROW)
        self.aux_states, self.final_states = (each.view(dtype).view(size, -1) for each in (aux_states, final_states))
