"""A rank's trace: its counters and recent collectives, as 64-bit words that another process can read.

It does not import torch. This is the CPU's writer, and the twin of `device_trace.py`.
"""

from enum import IntEnum

import numpy as np


class Phase(IntEnum):
    """In the order of a step. FOLLOW is the draft head's extend pass. Hang reports store these names."""

    FORWARD = 1
    VERIFY = 2
    FOLLOW = 3
    DRAFT = 4
    ENDED = 5


class Operation(IntEnum):
    ALL_REDUCE = 1
    ALL_GATHER = 2
    TOKENS = 3
    DISPATCH = 5
    COMBINE = 6
    SEND = 7
    RECEIVE = 8


# The first four words are the tag that a collective carries. PASS counts the draft passes begun in this step.
EPOCH, STEP, PHASE, PASS = range(TAG_WORDS := 4)
STEPS_ENDED, PASSES_BEGUN, PASSES_ENDED, DRAFTED, ACCEPTED, COLLECTIVES, PHASE_COLLECTIVES, MISMATCH = range(4, 12)
# A ring buffer of the collectives entered: step, phase, pass, operation and size in bytes.
RING, RING_LINES, RING_WIDTH = 16, 64, 5
# PASSES_ENDED as it stood at the end of each recent step.
PASS_HISTORY, HISTORY_STEPS = RING + RING_LINES * RING_WIDTH, 1024
TRACE_WORDS = PASS_HISTORY + HISTORY_STEPS


class Trace:
    def __init__(self, words: np.ndarray) -> None:
        self.words = words

    def reset(self, epoch: int) -> None:
        self.words[:] = 0
        self.words[:TAG_WORDS] = (epoch, -1, Phase.ENDED, 0)

    @property
    def saw_mismatch(self) -> bool:
        """Whether a collective has ever paired with one of another epoch, step or pass."""
        return bool(self.words[MISMATCH])

    def enter(self, step: int, phase: int) -> None:
        words = self.words
        words[PASSES_ENDED] = words[PASSES_BEGUN]
        if phase == Phase.FORWARD:
            words[PASS] = 0
        elif phase == Phase.DRAFT:
            words[PASS] += 1
            words[PASSES_BEGUN] += 1
        elif phase == Phase.ENDED:
            words[PASS_HISTORY + step % HISTORY_STEPS] = words[PASSES_ENDED]
            words[STEPS_ENDED] += 1
        words[STEP], words[PHASE], words[PHASE_COLLECTIVES] = step, phase, 0

    def collective(self, operation: int, size_bytes: int) -> None:
        words = self.words
        line = RING + words[COLLECTIVES] % RING_LINES * RING_WIDTH
        words[line : line + RING_WIDTH] = (*words[STEP:TAG_WORDS], operation, size_bytes)
        words[COLLECTIVES] += 1
        words[PHASE_COLLECTIVES] += 1
