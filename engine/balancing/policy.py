"""Evens out the ranks' loads with few moves, since each move is a read of an expert's weights."""

from collections.abc import Iterator, Sequence

import numpy as np

# A busiest rank within this factor of the mean is left alone, and a move must take this share of the mean off it.
_GOOD_ENOUGH, _MIN_GAIN = 1.03, 0.002


def rank_loads(placement: Sequence[int] | np.ndarray, loads: np.ndarray, num_ranks: int) -> np.ndarray:
    """An expert's copies share its load equally."""
    shares = loads / np.bincount(placement, minlength=len(loads))
    return shares[np.asarray(placement)].reshape(num_ranks, -1).sum(1)


def imbalance(placement: Sequence[int], loads: np.ndarray, num_ranks: int) -> float:
    """The busiest rank's load over the mean."""
    by_rank = rank_loads(placement, loads, num_ranks)
    return float(by_rank.max() / by_rank.mean()) if loads.any() else 1.0


def _best_swap(slots: np.ndarray, shares: np.ndarray, by_rank: np.ndarray) -> tuple[float, np.ndarray]:
    """Of a slot of the busiest rank with one of another. Returns the higher of the two new loads, and the slots."""
    busiest, changed = by_rank.argmax(), slots.copy()
    shed = shares[slots[busiest], None, None] - shares[slots]
    peaks = np.maximum(by_rank[busiest] - shed, by_rank[:, None] + shed)
    own, rank, slot = np.unravel_index(peaks.argmin(), peaks.shape)
    changed[busiest, own], changed[rank, slot] = slots[rank, slot], slots[busiest, own]
    return float(peaks.min()), changed


def _copies(slots: np.ndarray, loads: np.ndarray, by_rank: np.ndarray) -> Iterator[np.ndarray]:
    """Each way to give a spare slot to the busiest rank's hottest expert, or one of its own to a cold expert."""
    counts, busiest = np.bincount(slots.ravel(), minlength=len(loads)), by_rank.argmax()
    hottest = max(slots[busiest], key=lambda expert: loads[expert] / counts[expert])
    for rank, slot in zip(*(counts[slots] > 1).nonzero(), strict=True):
        changed = slots.copy()
        changed[rank, slot] = (loads / (counts + 1)).argmin() if rank == busiest else hottest
        yield changed


def _next_move(slots: np.ndarray, loads: np.ndarray) -> np.ndarray | None:
    """It lowers the busiest rank's load, and leaves every rank that it changes below that."""
    by_rank = rank_loads(slots.ravel(), loads, len(slots))
    if by_rank.max() <= _GOOD_ENOUGH * by_rank.mean():
        return None
    moves = [_best_swap(slots, loads / np.bincount(slots.ravel(), minlength=len(loads)), by_rank)]
    for changed in _copies(slots, loads, by_rank):
        after = rank_loads(changed.ravel(), loads, len(slots))
        moves.append((max(after[by_rank.argmax()], after[after != by_rank].max(initial=0)), changed))
    peak, best = min(moves, key=lambda move: move[0])
    return best if peak < by_rank.max() - _MIN_GAIN * by_rank.mean() else None


def rebalanced(placement: Sequence[int], loads: np.ndarray, num_ranks: int, max_moves: int) -> list[int]:
    """No rank gets more than `max_moves` new experts. Call it again for the rest."""
    slots = first = np.reshape(placement, (num_ranks, -1))
    while (changed := _next_move(slots, loads)) is not None and (changed != first).sum(1).max() <= max_moves:
        slots = changed
    return slots.ravel().tolist()
