"""What a target rank needs from the runner of a draft head. `HeadSpec` declares its passes, rows and lookahead."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ....kernels.inputs.head_rows import TargetRows
from ....models.cache import Cache, new_cache
from ....models.decoder import Decoder
from ....models.heads.loading import load_head, open_head_weights
from ...config.engine_config import EngineConfig
from ...messages import StepHeader
from ...training.arrays import ArrayWeights
from ...training.versions import PromotedHead
from ..batch.inputs import RequestInput
from ..batch.request_state import RequestState
from ..cuda_graphs import GraphSet
from ..sampling.sampler import Sampler
from .draft_sampler import DraftSampler
from .overwrite import overwrite

DraftPass = Callable[[], None]


class Proposer(ABC):
    """It runs after each target pass. Its drafts stay on the device for the next step."""

    # [request indices, drafts], on TP rank 0 of an engine that cuts drafts by them. Higher is likelier to be accepted.
    confidences: torch.Tensor | None = None

    def __init__(self, config: EngineConfig, target: Decoder, request_state: RequestState, sampler: Sampler) -> None:
        assert config.head is not None
        self._config, self._spec, self._request_state = config, config.head.spec, request_state
        self._parallel, self._device = target.parallel, request_state.block_table.device
        self._dtype: torch.dtype = getattr(torch, config.head_dtype)
        self._local_spec = target.parallel.shard.local_spec(self._spec.blocks)
        weights = open_head_weights(*config.head, self._dtype, self._device, target.parallel)
        self._load_head = partial(load_head, self._spec, target=target, num_positions=config.max_model_len)
        self._head = self._load_head(weights)
        self._staging_stream = torch.cuda.Stream() if config.training and self._device.type == "cuda" else None
        self.drafts = DraftSampler(config, request_state, sampler, self._head.target_ids, target.parallel.is_leader)

    def allocate(self, num_blocks: int, target: Cache) -> None:
        """Call it whenever the target has a new cache."""
        scales = (
            ((1.0, 1.0),) * len(self._local_spec.sublayers("attention")) if self._config.has_fp8_head_cache else None
        )
        block_size = self._config.options.block_size
        self.cache = new_cache(self._local_spec, num_blocks, block_size, self._dtype, self._device, scales=scales)

    def stage_head(self, head: PromotedHead) -> Any:
        """Builds this rank's shard of a trained head. It may run in another thread, beside the steps."""
        weights = ArrayWeights(head.arrays, self._dtype, self._device, self._parallel)
        if (stream := self._staging_stream) is None:
            return self._load_head(weights)
        # It reuses the memory of the last staged head, which the steps' stream has read.
        stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.stream(stream):
            staged = self._load_head(weights)
        stream.synchronize()
        return staged

    def install_head(self, staged: Any) -> None:
        """Call it between two steps."""
        if self._device.type == "cuda":
            overwrite(self._head, staged)
        else:
            # A CPU has no graphs, and its packed weights cannot be written to.
            self._head = staged
        self.drafts.use_vocabulary(self._head.target_ids)
        # Another head's KV would mislead this one, and a cached system prompt would keep it for ever.
        for tensor in self.cache.tensors:
            tensor.zero_()

    @abstractmethod
    def capture(self, graphs: GraphSet, rows: TargetRows) -> None:
        """`rows` is a dummy batch of one graph size."""

    @abstractmethod
    def extend(
        self, inputs: Sequence[RequestInput], header: StepHeader, rows: TargetRows, graphs: GraphSet | None
    ) -> None:
        """Launches what the head does for the target's rows. Call it after the target has accepted its drafts."""

    def draft_passes(
        self, inputs: Sequence[RequestInput], count: int, size: int, graphs: GraphSet | None
    ) -> list[DraftPass]:
        """`count` passes for at least `size` requests. All EP ranks run as many, whatever their requests need."""
        if not count:
            return []
        drafting = [request_input for request_input in inputs if request_input.next_drafts]
        size = max(size, self._config.padded_size(len(drafting)))
        self.drafts.stage(drafting, size)
        return self._passes(count, size, graphs if size in self._config.graph_sizes else None)

    @abstractmethod
    def _passes(self, count: int, size: int, graphs: GraphSet | None) -> list[DraftPass]: ...
