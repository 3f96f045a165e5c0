"""How much work a DP group holds, for autoscaling and draining."""

from collections.abc import Iterable
from typing import NamedTuple

from .sequence import Sequence

# A waiting request counts with at most this many output tokens. Most ask for far more than they use.
_EXPECTED_OUTPUT_TOKENS = 256


class Backlog(NamedTuple):
    queued_tokens: int = 0
    utilisation: float = 0.0  # of max_num_seqs or of the KV blocks, whichever is fuller
    is_idle: bool = True  # no request, and no lease that another engine may still read


def queued_tokens(waiting: Iterable[Sequence], admitted: Iterable[Sequence]) -> int:
    to_come = sum(min(each.request.max_len, len(each.token_ids) + _EXPECTED_OUTPUT_TOKENS) for each in waiting)
    return to_come + sum(each.prefill_left for each in admitted)
