"""A rank's part of EPLB: it reads the experts that it is to take beside its steps, and takes them at one step."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from ...models.layers.balanced_experts import BalancedExperts, StagedExperts
from ..balancing.expert_map import ExpertMap, LayerLoad


class ExpertMover:
    """Only a plan or a new epoch changes its map, so all EP ranks agree on it in every step."""

    def __init__(self, layers: Mapping[str, BalancedExperts], device: str) -> None:
        self.version = self._newest = 0
        self._layers, self._lock = layers, threading.Lock()
        self._staged: dict[int, list[tuple[BalancedExperts, StagedExperts]]] = {}
        self._stream = torch.cuda.Stream() if device == "cuda" else None

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def read_loads(self) -> dict[str, LayerLoad]:
        """Call it from another thread. It does not wait for the steps, so it may miss the newest rows."""
        with self._beside_steps():
            return {name: LayerLoad(each.placement, each.table.loads.tolist()) for name, each in self._layers.items()}

    def stage(self, wanted: ExpertMap) -> None:
        """Call it from another thread, once the last map that a plan named is in use. A late call does nothing."""
        with self._lock:
            if wanted.version > self._newest:
                self._staged.clear()
                if self._stream:
                    # It reuses the memory of the last staged experts, which the steps' stream has read.
                    self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
                with self._beside_steps():
                    pairs = ((self._layers.get(name), each) for name, each in wanted.placements.items())
                    staged = [(layer, layer.stage(each)) for layer, each in pairs if layer and each != layer.placement]
                self._staged[wanted.version], self._newest = staged, wanted.version

    def use(self, version: int) -> None:
        if version != self.version:
            for layer, staged in self._staged.pop(version):
                layer.install(staged)
            self.version = version

    def adopt(self, wanted: ExpertMap) -> None:
        """Before an epoch, from whatever map it had."""
        with self._lock:
            self._staged.clear()
            for name, layer in self._layers.items():
                layer.move_now(wanted.placements.get(name, ()))
            self.version, self._newest = wanted.version, max(self._newest, wanted.version)
