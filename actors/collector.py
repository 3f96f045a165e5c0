"""Keeps Python's garbage collector from stalling a process that serves."""

import gc

# More than a step of 1,000 requests allocates. At Python's default, each step's messages start collections and
# survive them, which leads to a full one every second.
_YOUNG_OBJECTS = 10_000


def freeze_heap() -> None:
    """Once all is loaded. A full collection would otherwise walk all of torch's and transformers' objects."""
    gc.collect()
    gc.freeze()


def collect_less_often() -> None:
    """Not for a process with tensors, whose memory a cycle could hold."""
    gc.set_threshold(_YOUNG_OBJECTS)
