"""The hosts of a replica's actors. A probe on each other host reads their boards, and ends their processes."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.util.placement_group import PlacementGroup

from ..probe import Probe, Process
from ..watchdog import Member, within
from .bundles import create_actor

_KILL_TIMEOUT_S = 5.0


def _processes_by_node(members: Iterable[Member]) -> dict[str, list[Process]]:
    processes = defaultdict(list)
    for member in members:
        processes[member.identity.address.node_id].append(member.identity.process)
    return processes


class Hosts:
    def __init__(self, own_node: str) -> None:
        self.probes: dict[str, Any] = {}  # by node
        self.draining: set[str] = set()  # including those that have left since
        self._own_node = own_node
        self._groups: dict[str, PlacementGroup] = {}  # of the probes

    def add(self, node: str, group: PlacementGroup, bundle: int) -> None:
        if node != self._own_node and node not in self.probes:
            self.probes[node] = create_actor(type("OutriderProbe", (Probe,), {}), bundle, cpus=0, group=group)
            self._groups[node] = group

    def forget(self, released: Collection[PlacementGroup]) -> None:
        """Ray has ended the probes in those groups."""
        for node in [node for node, group in self._groups.items() if group in released]:
            self.probes.pop(node, None)
            del self._groups[node]

    async def find_draining(self) -> None:
        if self.probes:
            with suppress(Exception):  # whatever the error, the GCS is asked again soon
                self.draining.update(await asyncio.to_thread(cluster_state.get_draining_nodes))
            self.draining.discard(self._own_node)

    async def end_processes(self, members: Iterable[Member]) -> None:
        """Call it after `ray.kill`."""
        for node, processes in _processes_by_node(members).items():
            if node == self._own_node:
                Probe().kill(processes)
            elif probe := self.probes.get(node):
                try:
                    await within(_KILL_TIMEOUT_S, probe.kill.remote(processes))
                except (ray.exceptions.RayError, TimeoutError):
                    ray.kill(probe)
                    # Another group may have replaced it meanwhile.
                    if self.probes.get(node) is probe:
                        del self.probes[node]

    def stop(self, members: Iterable[Member], folder: Path) -> None:
        """Ends those processes, and then the probes. The other hosts also lose the folder of sockets."""
        processes, calls = _processes_by_node(members), []
        Probe().kill(processes.get(self._own_node, []))
        for node, probe in self.probes.items():
            calls += [probe.kill.remote(processes.get(node, [])), probe.remove.remote(folder)]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=_KILL_TIMEOUT_S)
        for probe in self.probes.values():
            ray.kill(probe)
        self.probes = {}
