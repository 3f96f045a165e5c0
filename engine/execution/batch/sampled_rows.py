"""Narrows a prefill's last layer to the rows that sample. The other rows only need their KV from it."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from ....kernels.attention.metadata import PAD_SLOT_ID, AttentionMetadata
from ....models.decoder import LastLayerRows
from ....models.spec import ModelSpec
from ...config.engine_config import EngineConfig
from .inputs import RequestInput, to_device
from .two_shapes import Builder

# With fewer to skip, the extra launches cost more than they save.
MIN_SKIPPED_ROWS = 256


def may_narrow(config: EngineConfig, spec: ModelSpec) -> bool:
    """Not if a head or capture reads every row's final state, or if EP ranks must agree on the rows."""
    first, *rest = (each.kind for each in spec.layers[-1])
    is_plain = first == "attention" and not {"attention", "recurrent"} & set(rest) and not spec.indexer
    head = config.head.spec if config.head and config.head.spec.has_cache else None
    reads_final = head is not None and not 0 <= max(head.aux_layers, default=-1) <= spec.first_narrow_layer
    return is_plain and not (reads_final or config.capture or config.layout.is_dp_ep or config.options.batch_invariant)


def sampled_rows(
    inputs: Sequence[RequestInput], batch: AttentionMetadata, attention: Builder, query_len: int
) -> LastLayerRows | None:
    """None if the pass should not be narrowed. `attention` must not be the builder of `batch`."""
    ends = accumulate(len(each.token_ids) for each in inputs)
    wanted = [row for each, end in zip(inputs, ends, strict=True) for row in range(end - each.num_logits, end)]
    if len(batch.positions) - len(wanted) < MIN_SKIPPED_ROWS or any(each.logprob_token_ids for each in inputs):
        return None
    kept = [each._replace(token_ids=[0] * each.num_logits) for each in inputs if each.num_logits]
    rows = to_device(wanted, torch.int64, batch.positions.device)
    assert batch.is_live is not None
    narrowed = AttentionMetadata(
        request_indices=batch.request_indices[rows],
        positions=batch.positions[rows],
        slot_mapping=batch.slot_mapping.new_full(rows.shape, PAD_SLOT_ID),
        block_table=batch.block_table,
        block_size=batch.block_size,
        backend=attention.stage(kept, attention.shape(len(wanted), query_len), is_graph=False)(),
        is_live=batch.is_live[rows],
        other_tables=batch.other_tables,
    )
    return LastLayerRows(rows, narrowed)
