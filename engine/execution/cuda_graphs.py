"""Captures and replays a model's CUDA graphs."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch


class GraphSet:
    """The graphs share one memory pool, so each must write its results to tensors allocated outside it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """torch caches memory for each stream. So the captures borrow that of eager steps, and then give it back."""
        torch.cuda.empty_cache()
        yield
        torch.cuda.empty_cache()

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Compiling and cuBLAS's set-up cannot happen inside a capture.
            work()
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        self._graphs[key] = graph

    def clear(self) -> None:
        torch.cuda.synchronize()
        self._graphs.clear()

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()
