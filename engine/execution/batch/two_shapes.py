"""Attention for a model whose sliding and full layers differ in KV shape. Each shape has its own tiles and back end."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

from torch import Tensor

from ....kernels.attention.metadata import AttentionBackend, AttentionMetadata, LayerCache
from ....models.spec import ModelSpec
from ...config.engine_config import EngineConfig
from .attention import AttentionBuilder, AttentionShape, BackendFactory
from .inputs import RequestInput


class _ByWindow(AttentionBackend):
    def __init__(self, sliding: AttentionBackend, full: AttentionBackend) -> None:
        self._sliding, self._full = sliding, full

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: AttentionMetadata,
        window: int | None = None,
        scale: float | None = None,
        latent_queries: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        backend = self._sliding if window else self._full
        return backend.attend(queries, cache, batch, window, scale, latent_queries, sinks)

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> AttentionBackend:
        return _ByWindow(self._sliding.for_single_rows(rows, is_live), self._full.for_single_rows(rows, is_live))

    def absorb(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("MLA has one KV shape")

    def attend_latent(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("MLA has one KV shape")


def _by_window(sliding: BackendFactory, full: BackendFactory) -> BackendFactory:
    return lambda: _ByWindow(sliding(), full())


class TwoShapeBuilder:
    """It has the methods of `AttentionBuilder`."""

    def __init__(self, builders: Sequence[AttentionBuilder]) -> None:
        self._builders = builders

    def use_cudnn(self) -> None:
        for builder in self._builders:
            builder.use_cudnn()

    def warm_up_chunks(self) -> Iterator[tuple[int, int]]:
        yield from dict.fromkeys(chunk for builder in self._builders for chunk in builder.warm_up_chunks())

    def shape(self, num_rows: int, query_len: int, has_prefill: bool = False) -> AttentionShape:
        return tuple(
            part._replace(kv_shape=index)
            for index, builder in enumerate(self._builders)
            for part in builder.shape(num_rows, query_len, has_prefill)
        )

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> BackendFactory:
        return _by_window(*(builder.for_single_rows(rows, is_live) for builder in self._builders))

    def stage(self, inputs: Sequence[RequestInput], shape: AttentionShape, is_graph: bool) -> BackendFactory:
        shapes = [tuple(part for part in shape if part.kv_shape == index) for index in range(len(self._builders))]
        pairs = zip(self._builders, shapes, strict=True)
        return _by_window(*(builder.stage(inputs, own, is_graph) for builder, own in pairs))


Builder = AttentionBuilder | TwoShapeBuilder


def attention_builder(
    config: EngineConfig, spec: ModelSpec, like: Tensor, is_invariant: bool = False, is_fp8: bool = False
) -> Builder:
    builders = [AttentionBuilder(config, each, like, is_invariant, is_fp8) for each in spec.by_kv_shape()]
    return TwoShapeBuilder(builders) if spec.full_kv else builders[0]
