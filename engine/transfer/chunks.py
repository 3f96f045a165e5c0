"""Cuts a transfer into bounded reads, whatever the two sides' block and tensor-parallel sizes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .protocol import Card, Pool, TransferFailed


class Part(NamedTuple):
    """Some cells and heads of one pool, in each of some layers."""

    pool: str
    layers: range
    cells: np.ndarray
    heads: range  # counted in that pool


class Chunk(NamedTuple):
    card: Card
    source: Part
    target: Part
    size_bytes: int


class Limits(NamedTuple):
    size_bytes: int
    staged_bytes: int  # where the two sides' cells hold other heads, and so pass through a buffer


def cells_of(blocks: Sequence[int], block_size: int, positions: range) -> np.ndarray:
    index = np.arange(positions.start, positions.stop)
    return np.asarray(blocks, np.int64)[index // block_size] * block_size + index % block_size


def _heads_of(pool: Pool) -> range:
    return range(pool.first_head, pool.first_head + pool.shape[2])


def _suppliers(name: str, own: Pool, cards: Sequence[Card], rank: int) -> Iterator[tuple[Card, range]]:
    """Where several ranks hold a head, the readers spread over them."""
    head, end = own.first_head, _heads_of(own).stop
    while head < end:
        holders = [card for card in cards if name in card.pools and head in _heads_of(card.pools[name])]
        if not holders:
            raise TransferFailed(f"the other engine offers no {name} for head {head}")
        card = holders[rank % len(holders)]
        stop = min(end, _heads_of(card.pools[name]).stop)
        yield card, range(head, stop)
        head = stop


def cut(
    pools: Mapping[str, Pool],
    rank: int,
    cards: Sequence[Card],
    source_cells: np.ndarray,
    target_cells: np.ndarray,
    limits: Limits,
) -> Iterator[Chunk]:
    for name, own in pools.items():
        num_layers, _, _, width = own.shape
        for card, heads in _suppliers(name, own, cards, rank):
            theirs, cell_bytes = card.pools[name], len(heads) * width * own.item_bytes
            most_bytes = limits.size_bytes if _heads_of(own) == _heads_of(theirs) else limits.staged_bytes
            most_cells = max(1, most_bytes // (theirs.shape[2] * width * own.item_bytes))
            layers_each = max(1, most_cells // len(target_cells))
            for first_layer in range(0, num_layers, layers_each):
                layers = range(num_layers)[first_layer : first_layer + layers_each]
                for first in range(0, len(target_cells), most_cells):
                    source, target = (
                        Part(name, layers, cells[first : first + most_cells], _counted_in(pool, heads))
                        for pool, cells in ((theirs, source_cells), (own, target_cells))
                    )
                    yield Chunk(card, source, target, len(layers) * len(target.cells) * cell_bytes)


def _counted_in(pool: Pool, heads: range) -> range:
    return range(heads.start - pool.first_head, heads.stop - pool.first_head)
