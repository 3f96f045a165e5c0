"""The shared memory in which the verifier hands a step's grammar masks to the target.

One set of lines is enough: masks for a step are made from the last step's result, which follows the upload of its own.
"""

import mmap
import os
import weakref

import numpy as np

from .config.resolved import EngineConfig


class MaskMemory:
    def __init__(self, config: EngineConfig, path: str | None = None) -> None:
        """Makes the memory, or opens another process's by its `path`."""
        words = -(-config.target.spec.vocab_size // 32)
        size_bytes = config.max_draws * words * 4
        # It has no name in any folder, so a crash leaves nothing behind.
        descriptor = os.open(path, os.O_RDWR) if path else os.memfd_create("outrider-masks")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size_bytes)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.lines = np.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=np.int32).reshape(-1, words)
