"""How PP cuts a model's layers into stages."""

from itertools import pairwise

from ..errors import StartupError
from ..spec import Layer, ModelSpec


def _may_start_stage(spec: ModelSpec, layer: Layer) -> bool:
    """Under DSA, a layer without an indexer needs the top-k of the one before it."""
    attention = [each for each in layer if each.kind == "attention"]
    return not (spec.indexer and attention) or attention[0].has_indexer


def split_layers(spec: ModelSpec, pp_size: int) -> list[range]:
    """As evenly as it can. The last stage gets the fewest, since it also samples and drafts."""
    num_layers, cuts = len(spec.layers), [0]
    if pp_size > 1 and (spec.per_layer_width or any(each.shares_kv for each in spec.sublayers("attention"))):
        raise StartupError(
            f"pipeline_parallel_size is {pp_size}, but this model's later layers read the KV or the embeddings of "
            "earlier ones. Remove it."
        )
    places = [number for number in range(1, num_layers) if _may_start_stage(spec, spec.layers[number])]
    if pp_size > len(places) + 1:
        limit = f"{num_layers} layers" if num_layers > 1 else "one layer"
        if len(places) + 1 < num_layers:
            limit = f"{len(places) + 1} runs of layers that share an indexer"
        raise StartupError(f"pipeline_parallel_size is {pp_size}, but the model has only {limit}. Lower it.")
    for stage in range(1, pp_size):
        even = -(-num_layers * stage // pp_size)
        allowed = [each for each in places[: len(places) - (pp_size - 1 - stage)] if each > cuts[-1]]
        cuts.append(min((abs(each - even), each) for each in allowed)[1])
    return [range(*each) for each in pairwise([*cuts, num_layers])]
