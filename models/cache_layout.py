"""How a model's layers share one pool of KV blocks. It is plain data, so the scheduler needs no torch for it.

Attention layers with the same window make a cache group. A block holds the KV of a fixed number of layers, so a group
with more layers has several block tables. A saved recurrent state fills whole blocks of the same pool.

Where two groups differ in KV shape, a block is made of planes that hold a whole number of either group's layers. Narrow
layers cut each block of their plane into parts, and multiply their block ids by the number of parts. So an id covers
the same bytes in every group, and the kernels see ordinary blocks.
"""

import math
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from .spec import ModelSpec

# The smallest group sets the planes in a block, unless that would take many more tables than this.
_USUAL_TABLES = 7


class CacheGroup(NamedTuple):
    window: int | None  # it keeps the blocks of this many positions, or all
    num_tables: int


class LayerPlace(NamedTuple):
    table: int
    plane: int  # among those in a block
    part: int = 0
    num_parts: int = 1  # the layers of its shape that a plane holds


class TableView(NamedTuple):
    """A block table as the kernels read it."""

    table: int
    multiplier: int  # of its block ids


class CacheLayout(NamedTuple):
    groups: tuple[CacheGroup, ...]  # the longest window first; their tables are numbered in this order
    places: tuple[LayerPlace, ...]  # of each attention layer; those that share their KV have the same
    min_planes: int = 0  # of a pipeline stage, whose blocks may have to hold more state than its KV would

    @property
    def num_tables(self) -> int:
        return sum(group.num_tables for group in self.groups)

    @property
    def num_planes(self) -> int:
        return max([self.min_planes, *(place.plane + 1 for place in self.places)])

    @property
    def views(self) -> list[TableView]:
        """The first is the first table as it is, by which a head's cache goes."""
        return sorted({TableView(0, 1), *(TableView(place.table, place.num_parts) for place in self.places)})

    def keeping_first_group(self) -> "CacheLayout":
        """The same places, but the first group keeps all its blocks."""
        return self._replace(groups=(self.groups[0]._replace(window=None), *self.groups[1:]))


def plane_width(spec: ModelSpec) -> int:
    """The keys, or the values, that a plane holds for one token."""
    return math.lcm(*(each.num_kv_heads * each.head_dim for each in spec.by_kv_shape()))


def _for_all_layers(spec: ModelSpec, own_places: list[LayerPlace]) -> tuple[LayerPlace, ...]:
    """`own_places` are those of the layers with KV of their own."""
    owners = spec.kv_owners()
    by_owner = dict(zip(sorted(set(owners)), own_places, strict=True))
    return tuple(by_owner[owner] for owner in owners)


def single_table(spec: ModelSpec) -> CacheLayout:
    """For a drafter. It uses the ids in the target's first table, and so keeps all its blocks.

    Each KV shape has planes of its own.
    """
    shapes = [spec.kv_shape_index(each) for each in spec.sublayers("attention") if not each.shares_kv]
    places = [LayerPlace(0, shapes[:number].count(shape)) for number, shape in enumerate(shapes)]
    return CacheLayout((CacheGroup(None, 1),), _for_all_layers(spec, places))


def _planes_and_parts(spec: ModelSpec) -> tuple[dict[int | None, int], dict[int | None, int]]:
    """By window: the planes that its layers fill, and how many of them share one."""
    layers = [each for each in spec.sublayers("attention") if not each.shares_kv]
    counts, width = Counter(each.window for each in layers), plane_width(spec)
    shapes = {window: spec.for_attention(each) for window, each in {each.window: each for each in layers}.items()}
    parts = {window: width // (own.num_kv_heads * own.head_dim) for window, own in shapes.items()}
    return {window: -(-count // parts[window]) for window, count in counts.items()}, parts


def _placed(spec: ModelSpec, groups: tuple[CacheGroup, ...], size: int) -> CacheLayout:
    """With `size` planes in a block."""
    parts, places = _planes_and_parts(spec)[1], []
    firsts = accumulate((group.num_tables for group in groups), initial=0)
    next_place = {
        each.window: size * parts.get(each.window, 1) * first for each, first in zip(groups, firsts, strict=False)
    }
    for window in (each.window for each in spec.sublayers("attention") if not each.shares_kv):
        plane, part = divmod(next_place[window], parts[window])
        places.append(LayerPlace(*divmod(plane, size), part, parts[window]))
        next_place[window] += 1
    return CacheLayout(groups, _for_all_layers(spec, places))


def grouped_by_window(spec: ModelSpec) -> CacheLayout:
    """`spec` is a rank's, since TP can shrink one KV shape and not the other."""
    planes, parts = _planes_and_parts(spec)
    size = max(min(planes.values()), -(-sum(planes.values()) // (_USUAL_TABLES * max(parts.values()))))
    windows = sorted(planes, key=lambda each: (each is not None, -(each or 0)))
    return _placed(spec, tuple(CacheGroup(window, -(-planes[window] // size)) for window in windows), size)


def for_stage(whole: ModelSpec, stage: ModelSpec) -> CacheLayout:
    """It has the whole model's tables, since all stages get the same block ids. Only its blocks are smaller."""
    layout, planes = grouped_by_window(whole), _planes_and_parts(stage)[0]
    size = max(1, *(-(-planes.get(window, 0) // num_tables) for window, num_tables in layout.groups))
    num_recurrent, all_recurrent = (len(each.sublayers("recurrent")) for each in (stage, whole))
    for_states = -(-layout.num_planes * num_recurrent // all_recurrent) if num_recurrent else 1
    return _placed(stage, layout.groups, size)._replace(min_planes=for_states)


def saved_state_slots(spec: ModelSpec, item_bytes: int, kv_item_bytes: int) -> int:
    """The KV slots that hold one request's matrices and last convolution inputs. `spec` is a rank's."""
    if not (own := spec.recurrent):
        return 0
    layer_bytes = 4 * own.num_heads * own.value_dim * own.key_dim + item_bytes * (own.num_taps - 1) * own.num_channels
    width = spec.head_dim + (spec.latent.rank if spec.latent else spec.head_dim)
    slot_bytes = kv_item_bytes * grouped_by_window(spec).num_planes * spec.num_kv_heads * width
    return -(-len(spec.sublayers("recurrent")) * layer_bytes // slot_bytes)
