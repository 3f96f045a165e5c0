"""The shared memory in which the verifier hands a step's grammar bitmasks to the target.

One buffer is enough. A step's masks are made from the previous step's result, so the previous masks are already
uploaded.
"""

import mmap
import os
import weakref

import numpy as np

from ..config.engine_config import EngineConfig


class MaskMemory:
    def __init__(self, config: EngineConfig, path: str | None = None) -> None:
        """Makes the memory, or opens another process's by its `path`."""
        words = -(-config.target.spec.vocab_size // 32)
        size_bytes = config.max_logit_rows * words * 4
        # It has no name in any folder, so a crash leaves nothing behind.
        descriptor = os.open(path, os.O_RDWR) if path else os.memfd_create("outrider-masks")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size_bytes)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.bitmasks = np.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=np.int32).reshape(-1, words)
