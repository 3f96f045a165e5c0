"""Which placement group holds each DP group. Serve books those of the start, and an elastic engine any further ones."""

import asyncio
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....engine.config.parallel import ActorId, ParallelLayout
from ...placement import PROCESS_CPUS, bundle_of


def create_actor(
    actor_class: type,
    bundle: int,
    *args: Any,
    cpus: float = PROCESS_CPUS,
    gpus: float = 0,
    group: PlacementGroup | None = None,
) -> Any:
    """Creates an actor in that bundle, by default of the replica's own group. Ray ends it when this process ends."""
    strategy = PlacementGroupSchedulingStrategy(group or _own_group(), bundle)
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote(*args)


def _own_group() -> PlacementGroup:
    group = ray.util.get_current_placement_group()
    assert group is not None
    return group


class _Booking(NamedTuple):
    """The bundles of one DP group."""

    group: PlacementGroup
    indices: range


class Bundles:
    def __init__(self, layout: ParallelLayout) -> None:
        self._layout, self._own = layout, _own_group()
        count = 1 + max(bundle_of(layout, layout.actor_id_of(rank)) for rank in range(layout.num_ranks))
        # By DP rank. Those past the engine's size are spare.
        self._bookings = [_Booking(self._own, range(each, count, layout.dp_size)) for each in range(layout.dp_size)]

    def find(self, actor_id: ActorId) -> tuple[PlacementGroup, int]:
        group, indices = self._bookings[actor_id.dp_rank]
        return group, indices[bundle_of(self._layout._replace(dp_size=1), actor_id._replace(dp_rank=0))]

    def book(self, dp_size: int) -> None:
        """Ray places them once it has room. They ask for what the second DP group does, which the user may have set."""
        while len(self._bookings) < dp_size:
            specs = self._own.bundle_specs[1 :: self._layout.dp_size]
            self._bookings.append(_Booking(ray.util.placement_group(specs), range(len(specs))))

    def release(self, dp_size: int) -> list[PlacementGroup]:
        """Gives back what lies past that size, except for Serve's own group. Returns what it gave back."""
        spare = self._bookings[dp_size:]
        self._bookings[dp_size:] = [each for each in spare if each.group is self._own]
        released = [each.group for each in spare if each.group is not self._own]
        for group in released:
            ray.util.remove_placement_group(group)
        return released

    async def placed(self) -> list[bool]:
        """For each booking, whether it is on living nodes."""

        def read(bookings: list[_Booking]) -> list[bool]:
            living = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            groups = {each.group.id: each.group for each in bookings}
            nodes = {key: ray.util.placement_group_table(each)["bundles_to_node_id"] for key, each in groups.items()}
            return [all(nodes[group.id].get(index) in living for index in indices) for group, indices in bookings]

        return await asyncio.to_thread(read, self._bookings.copy())

    def fill_gaps(self, placed: list[bool], dp_ranks: range) -> None:
        """Gives those DP ranks the placed bookings of later ones, where their own are not placed."""
        spares = [index for index in range(dp_ranks.stop, len(placed)) if placed[index]]
        for gap, spare in zip((each for each in dp_ranks if not placed[each]), spares, strict=False):
            self._bookings[gap], self._bookings[spare] = self._bookings[spare], self._bookings[gap]
