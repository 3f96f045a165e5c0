"""Cuts a transfer into bounded reads, for any block sizes and TP sizes on the two sides."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .protocol import AgentMetadata, Extent, Pool, TransferFailed


class Part(NamedTuple):
    """Some slots and heads of one pool, in some layers."""

    pool: str
    layers: range
    slots: np.ndarray
    heads: range  # relative to the pool's first head


class Chunk(NamedTuple):
    agent: AgentMetadata
    source: Part
    target: Part
    size_bytes: int


class Limits(NamedTuple):
    size_bytes: int
    staged_bytes: int  # for reads through a staging buffer, when the two sides hold different heads


def extent_slots(extent: Extent, block_size: int, positions: range) -> np.ndarray:
    index = np.arange(positions.start, positions.stop) - extent.start // block_size * block_size
    return np.asarray(extent.blocks, np.int64)[index // block_size] * block_size + index % block_size


def _heads_of(pool: Pool) -> range:
    return range(pool.first_head, pool.first_head + pool.shape[2])


def _head_sources(
    name: str, own: Pool, agents: Sequence[AgentMetadata], rank: int
) -> Iterator[tuple[AgentMetadata, range]]:
    """The ranks to read each head from. Where a head is replicated, the readers spread over the copies."""
    head, end = own.first_head, _heads_of(own).stop
    while head < end:
        workers = [agent for agent in agents if name in agent.pools and head in _heads_of(agent.pools[name])]
        if not workers:
            raise TransferFailed(f"the other engine offers no {name} for head {head}")
        agent = workers[rank % len(workers)]
        stop = min(end, _heads_of(agent.pools[name]).stop)
        yield agent, range(head, stop)
        head = stop


def split_into_chunks(
    pools: Mapping[str, Pool],
    rank: int,
    agents: Sequence[AgentMetadata],
    source_slots: np.ndarray,
    target_slots: np.ndarray,
    limits: Limits,
    layer_pair: tuple[int, int] | None = None,
) -> Iterator[Chunk]:
    """Of all of the pools' layers, or else from the first layer of `layer_pair` into the second."""
    for name, own in pools.items() if len(target_slots) else ():
        num_layers, _, _, width = own.shape
        source_layer, target_layer, num_layers = (*layer_pair, 1) if layer_pair else (0, 0, num_layers)
        for agent, heads in _head_sources(name, own, agents, rank):
            theirs, slot_bytes = agent.pools[name], len(heads) * width * own.item_bytes
            max_bytes = limits.size_bytes if _heads_of(own) == _heads_of(theirs) else limits.staged_bytes
            max_slots = max(1, max_bytes // (theirs.shape[2] * width * own.item_bytes))
            layers_each = max(1, max_slots // len(target_slots))
            for first_layer in range(0, num_layers, layers_each):
                layers = range(num_layers)[first_layer : first_layer + layers_each]
                for first in range(0, len(target_slots), max_slots):
                    source, target = (
                        Part(
                            name,
                            range(at + layers.start, at + layers.stop),
                            slots[first : first + max_slots],
                            _counted_in(pool, heads),
                        )
                        for pool, slots, at in ((theirs, source_slots, source_layer), (own, target_slots, target_layer))
                    )
                    yield Chunk(agent, source, target, len(layers) * len(target.slots) * slot_bytes)


def _counted_in(pool: Pool, heads: range) -> range:
    return range(heads.start - pool.first_head, heads.stop - pool.first_head)
