"""How a model's layers share one pool of KV blocks. It is plain data, so the scheduler needs no torch for it.

Attention layers with the same window make a cache group. A block holds the KV of a fixed number of layers, so a group
with more layers has several block tables. A saved recurrent state fills whole blocks of the same pool.
"""

from collections import Counter
from typing import NamedTuple

from .spec import ModelSpec

# The smallest group sets the layers in a block, unless that would take many more tables than this.
_USUAL_TABLES = 7


class CacheGroup(NamedTuple):
    window: int | None  # it keeps the blocks of this many positions, or all
    num_tables: int


class LayerPlace(NamedTuple):
    table: int
    layer: int  # among those in a block


class CacheLayout(NamedTuple):
    groups: tuple[CacheGroup, ...]  # the longest window first; their tables are numbered in this order
    places: tuple[LayerPlace, ...]  # of each attention layer

    @property
    def num_tables(self) -> int:
        return sum(group.num_tables for group in self.groups)

    @property
    def layers_in_block(self) -> int:
        return 1 + max((place.layer for place in self.places), default=-1)

    def keeping_first_group(self) -> "CacheLayout":
        """The same places, but the first group keeps all its blocks."""
        return self._replace(groups=(self.groups[0]._replace(window=None), *self.groups[1:]))


def single_table(spec: ModelSpec) -> CacheLayout:
    """For a drafter. It uses the ids in the target's first table, and so keeps all its blocks."""
    places = (LayerPlace(0, layer) for layer in range(len(spec.sublayers("attention"))))
    return CacheLayout((CacheGroup(None, 1),), tuple(places))


def grouped_by_window(spec: ModelSpec) -> CacheLayout:
    windows = [each.window for each in spec.sublayers("attention")]
    counts = Counter(windows)
    size = max(min(counts.values()), -(-len(windows) // _USUAL_TABLES))
    groups, next_place = list[CacheGroup](), {}
    for window in sorted(counts, key=lambda each: (each is not None, -(each or 0))):
        next_place[window] = size * sum(group.num_tables for group in groups)
        groups.append(CacheGroup(window, -(-counts[window] // size)))
    places = []
    for window in windows:
        places.append(LayerPlace(*divmod(next_place[window], size)))
        next_place[window] += 1
    return CacheLayout(tuple(groups), tuple(places))


def saved_state_slots(spec: ModelSpec, item_bytes: int, kv_item_bytes: int) -> int:
    """The KV slots that hold one request's matrices and last convolution inputs. `spec` is a rank's."""
    if not (own := spec.recurrent):
        return 0
    layer_bytes = 4 * own.num_heads * own.value_dim * own.key_dim + item_bytes * (own.num_taps - 1) * own.num_channels
    width = spec.head_dim + (spec.latent.rank if spec.latent else spec.head_dim)
    slot_bytes = kv_item_bytes * grouped_by_window(spec).layers_in_block * spec.num_kv_heads * width
    return -(-len(spec.sublayers("recurrent")) * layer_bytes // slot_bytes)
