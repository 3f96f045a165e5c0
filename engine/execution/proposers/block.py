"""Runs a head that drafts a whole block in one pass: DFlash, DFlash 2 or DSpark."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.attention.metadata import AttentionMetadata
from ....kernels.inputs.block_rows import BlockRows, prepare_block
from ....kernels.inputs.head_rows import DraftingRows, TargetRows
from ....models.cache import Cache
from ....models.decoder import Decoder
from ....models.heads.block.head import BlockHead
from ....models.heads.spec import BlockHeadSpec, BlockMask
from ...config.engine_config import EngineConfig
from ...messages import StepHeader
from ..batch.attention import AttentionBuilder
from ..batch.inputs import RequestInput, aligned
from ..batch.request_state import RequestState
from ..cuda_graphs import GraphSet
from ..sampling.sampler import Sampler
from .deferred_rows import DeferredRows
from .proposer import DraftPass, Proposer

# The LM head takes as many of a block's positions at once as fit in this, which bounds the logits' memory.
MAX_LOGIT_ROWS = 1024


class BlockProposer(Proposer):
    """The extend pass turns the target's states into the head's KV, each in its own position's slot.

    A block's own KV goes into the slots from the anchor on, which later extend passes overwrite.
    """

    _spec: BlockHeadSpec
    _head: BlockHead

    def __init__(self, config: EngineConfig, target: Decoder, request_state: RequestState, sampler: Sampler) -> None:
        super().__init__(config, target, request_state, sampler)
        max_size, rows = self.drafts.max_size, self._spec.rows_per_request
        self._rows = BlockRows._make(
            torch.zeros(max_size * rows, dtype=torch.int32, device=self._device) for _ in BlockRows._fields
        )
        like = torch.empty(0, dtype=self._dtype, device=self._device)
        attention = AttentionBuilder(config, self._local_spec, like, is_fp8=config.has_fp8_head_cache)
        self._backend_for = attention.for_equal_runs(max_size, rows)
        if config.cuts_drafts and self._parallel.is_leader:
            shape = (request_state.padding_index + 1, self._spec.drafts_per_pass)
            self.confidences = torch.zeros(shape, device=self._device)
        self._deferred = None
        # A transfer may write to a freed block at any time, and deferred rows could then overwrite that.
        if not config.options.kv_transfer_config:
            width = len(self._spec.aux_layers) * self._spec.target_width
            self._deferred = DeferredRows(width, getattr(torch, config.dtype), self._device)

    def allocate(self, num_blocks: int, target: Cache) -> None:
        super().allocate(num_blocks, target)
        if self._deferred:
            self._deferred.clear()

    def capture(self, graphs: GraphSet, rows: TargetRows) -> None:
        graphs.capture(("context", size := len(rows.states)), partial(self._write_context, rows))
        if self._deferred and size == self._config.graph_sizes[0]:
            self._deferred.clear()
            graphs.capture(("deferred context",), partial(self._write_context, self._deferred.rows))
        if size <= self.drafts.max_size:
            self.drafts.stage([], size)
            graphs.capture(("block", size), partial(self._draft_block, size))

    def extend(
        self, inputs: Sequence[RequestInput], header: StepHeader, rows: TargetRows, graphs: GraphSet | None
    ) -> None:
        deferred, size = self._deferred, len(rows.states)
        may_wait = deferred is not None and deferred.may_wait(inputs, size)
        if deferred and deferred.count and not (may_wait and deferred.has_room_for(inputs, size)):
            if graphs:
                graphs.replay(("deferred context",))
            else:
                self._write_context(TargetRows._make(field[: deferred.count] for field in deferred.rows))
            deferred.clear()
        if deferred and may_wait:
            return deferred.add(inputs, rows)
        return graphs.replay(("context", size)) if graphs else self._write_context(rows)

    def _passes(self, count: int, size: int, graphs: GraphSet | None) -> list[DraftPass]:
        return [partial(graphs.replay, ("block", size)) if graphs else partial(self._draft_block, size)]

    def _batch(self, rows: TargetRows | BlockRows, num_requests: int) -> AttentionMetadata:
        return AttentionMetadata(
            request_indices=rows.request_indices,
            positions=rows.positions,
            slot_mapping=rows.slot_mapping,
            block_table=self._request_state.block_table,
            block_size=self._config.options.block_size,
            backend=self._backend_for(num_requests),
        )

    def _write_context(self, target: TargetRows) -> None:
        self._head.write_context(target.states, self.cache, self._batch(target, 0))

    def _masked(self, rows: BlockRows, size: int, mask: BlockMask) -> AttentionMetadata:
        last_visible = None if mask.is_causal else rows.block_ends
        window_ends = rows.context_ends if mask.has_fixed_window else rows.positions
        return replace(self._batch(rows, size), last_visible=last_visible, window_ends=window_ends)

    def _draft_block(self, size: int) -> None:
        drafting, state = self.drafts.rows(size), self._request_state
        self.drafts.begin(drafting)
        rows = BlockRows._make(field[: size * self._spec.rows_per_request] for field in self._rows)
        prepare_block(state.block_table, self.drafts.bounds, self._spec.mask_token_id, drafting, state.progress, rows)
        batches = {mask: self._masked(rows, size, mask) for mask in dict.fromkeys(self._spec.masks)}
        states = self._head(rows.tokens, self.cache, batches)
        chunks = map(self._head.logits, states.split(max(1, MAX_LOGIT_ROWS // size)))
        if self._parallel.is_leader:
            self._draw(drafting, states, chunks)
        else:
            # Only TP rank 0 reads the logits, but every rank must enter their all-gather.
            for _ in chunks:
                pass
        if self._parallel.shard.tp_size > 1:
            drafts = state.progress.drafts.index_select(0, drafting.request_indices)
            self._parallel.broadcast_tokens(drafts.view(-1))
            state.progress.drafts.index_copy_(0, drafting.request_indices.long(), drafts)

    def _draw(self, rows: DraftingRows, states: Tensor, chunks: Iterator[Tensor]) -> None:
        """From left to right, since a draft's logits and its logits processors depend on the drafts before it."""
        (depth, size, _), estimate = states.shape, self._head.confidence
        previous, is_scored = self.drafts.inputs(size).tokens, self.confidences is not None
        gaps = torch.zeros(depth, aligned(size), device=self._device) if is_scored and not estimate else None
        for level, logits in enumerate(self._head.chain.rescore(chunks, states, previous)):
            tokens = self.drafts.sample(rows, self.drafts.in_target_ids(logits), None if gaps is None else gaps[level])
            self.drafts.append(rows, tokens)
        if self.confidences is not None:
            scores = estimate(states, self._previous_tokens(rows)) if estimate else gaps
            assert scores is not None
            self.confidences.index_copy_(0, rows.request_indices.long(), scores[:, :size].T)

    def _previous_tokens(self, rows: DraftingRows) -> Tensor:
        """[drafts, requests]: the anchor, and each draft but the last."""
        progress = self._request_state.progress
        return torch.cat(
            [progress.last_token[rows.request_indices][None], progress.drafts[rows.request_indices].T[1:-1]]
        )
