"""How PP cuts a model's layers into stages. A partition is the number of layers in each stage."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..errors import StartupError
from ..spec import Layer, ModelSpec

Partition = tuple[int, ...]


def _may_start_stage(spec: ModelSpec, layer: Layer) -> bool:
    """Under DSA, a layer without an indexer needs the top-k of the one before it."""
    attention = [each for each in layer if each.kind == "attention"]
    return not (spec.indexer and attention) or attention[0].has_indexer


def stage_starts(spec: ModelSpec, pp_size: int) -> list[int]:
    """The layers at which a later stage may begin. It raises if there are too few."""
    num_layers = len(spec.layers)
    if pp_size > 1 and (spec.per_layer_width or any(each.shares_kv for each in spec.sublayers("attention"))):
        raise StartupError(
            f"pipeline_parallel_size is {pp_size}, but this model's later layers read the KV or the embeddings of "
            "earlier ones. Remove it."
        )
    starts = [number for number in range(1, num_layers) if _may_start_stage(spec, spec.layers[number])]
    if pp_size > len(starts) + 1:
        limit = f"{num_layers} layers" if num_layers > 1 else "one layer"
        if len(starts) + 1 < num_layers:
            limit = f"{len(starts) + 1} runs of layers that share an indexer"
        raise StartupError(f"pipeline_parallel_size is {pp_size}, but the model has only {limit}. Lower it.")
    return starts


def check_partition(spec: ModelSpec, partition: Sequence[int]) -> None:
    if sum(partition) != len(spec.layers):
        raise StartupError(
            f"pp_layer_partition adds up to {sum(partition)} layers, but the model has {len(spec.layers)}. Correct it."
        )
    starts = stage_starts(spec, len(partition))
    for start in (each for each in accumulate(partition[:-1]) if each not in starts):
        raise StartupError(
            f"pp_layer_partition begins a stage at layer {start}, which shares the indexer of an earlier one. "
            f"Begin stages at the layers {', '.join(map(str, starts))}."
        )


def even_partition(costs: Sequence[int], starts: Sequence[int], pp_size: int) -> Partition:
    """The least sum of the stages' squared costs. On a tie, the later stage gets fewer layers."""
    before = [0, *accumulate(costs)]
    # By where the stages so far end: that sum, and their bounds.
    best = {0: (0, [0])}
    for ends in [*[starts] * (pp_size - 1), [len(costs)]]:
        earlier, best = best, {}
        for end in ends:
            ways = [
                (squares + (before[end] - before[start]) ** 2, [*bounds, end])
                for start, (squares, bounds) in reversed(earlier.items())
                if start < end
            ]
            if ways:
                best[end] = min(ways, key=lambda way: way[0])
    return tuple(end - start for start, end in pairwise(best[len(costs)][1]))
