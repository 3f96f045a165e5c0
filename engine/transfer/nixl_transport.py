"""One-sided reads through NIXL."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...models.errors import StartupError
from .chunks import Chunk, Limits, Part
from .protocol import Pool, TransferFailed
from .transport import Transport, describe


def load_library() -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    names = (f"nixl_cu{(torch.version.cuda or '13').split('.')[0]}", "nixl_cu13", "nixl_cu12")
    return import_module(next(filter(find_spec, names)))


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no base class
        raise TransferFailed(f"NIXL reported {type(error).__name__}") from None


def _memory_kind(pool: Pool) -> str:
    return "DRAM" if pool.gpu is None else "VRAM"


def _pieces(pool: Pool, part: Part, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The address, size and device of each contiguous range of slots in each layer."""
    _, num_slots, num_heads, width = pool.shape
    slot_bytes = num_heads * width * pool.item_bytes
    slots = np.asarray(part.layers)[:, None] * num_slots + part.slots[starts]
    pieces = np.empty((*slots.shape, 3), np.uint64)
    pieces[..., 0] = pool.address + slots * slot_bytes
    pieces[..., 1] = lengths * slot_bytes
    pieces[..., 2] = pool.gpu or 0
    return pieces.reshape(-1, 3)


class NixlTransport(Transport):
    LIMITS: ClassVar = {"cpu": Limits(2**26, staged_bytes=2**23), "cuda": Limits(2**30, staged_bytes=2**24)}

    def __init__(self, tensors: Mapping[str, Tensor], pools: Mapping[str, Pool], backends: list[str]) -> None:
        super().__init__(tensors, pools, backends)
        if self.device.type == "cuda":
            # Without NVLink, UCX would read another process's GPU memory over TCP, hundreds of times slower.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        nixl = load_library()
        # NIXL's own progress thread would spin a core.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=backends)
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, config)
        if missing := [name for name in backends if name not in self._agent.backends]:
            raise StartupError(f"option kv_transfer_config: NIXL cannot load the backend {missing[0]!r}. Remove it.")
        # Two pools may be views of the same memory.
        self._agent.register_memory(list({each.data_ptr(): each for each in tensors.values()}.values()))
        self._in_flight: set[Any] = set()
        self._slabs: dict[Tensor, Any] = {}  # each with its last read
        self.contact = self._agent.get_agent_metadata()

    def connect(self, contact: bytes) -> Any:
        with _failing():
            return self._agent.name if contact == self.contact else self._agent.add_remote_agent(contact)

    def disconnect(self, peer: Any) -> None:
        # NIXL forgets a failed peer by itself.
        with suppress(TransferFailed), _failing():
            if peer != self._agent.name:
                self._agent.remove_remote_agent(peer)

    def read(self, peer: Any, chunk: Chunk) -> Callable[[], bool]:
        source, target = chunk.source, chunk.target
        own, theirs = self.pools[target.pool], chunk.agent.pools[source.pool]
        if own.shape[2] == theirs.shape[2]:
            return partial(self._has_ended, self._post(peer, own, target, theirs, source))
        # Reading some heads of each slot would take thousands of tiny reads. Staging whole slots is much faster.
        slab, shape = self._free_slab(), (len(source.layers), len(source.slots), *theirs.shape[2:])
        staged = slab.view(self.tensors[target.pool].dtype)[: math.prod(shape)].view(shape)
        whole = Part("", range(shape[0]), np.arange(shape[1]), range(shape[2]))
        handle = self._slabs[slab] = self._post(peer, describe(staged), whole, theirs, source)

        def has_ended() -> bool:
            if is_whole := self._has_ended(handle):
                self._unpack(staged[:, :, source.heads.start : source.heads.stop], target)
            return is_whole

        return has_ended

    def _free_slab(self) -> Tensor:
        for slab, last_read in self._slabs.items():
            if last_read not in self._in_flight:
                return slab
        self._agent.register_memory(
            slab := torch.empty(self.limits.staged_bytes, dtype=torch.uint8, device=self.device)
        )
        self._slabs[slab] = None
        return slab

    def _post(self, peer: Any, own: Pool, target: Part, theirs: Pool, source: Part) -> Any:
        begins_run = np.ones(len(target.slots), bool)
        begins_run[1:] = (np.diff(target.slots) != 1) | (np.diff(source.slots) != 1)
        starts = np.flatnonzero(begins_run)
        lengths = np.diff(starts, append=len(begins_run))
        with _failing():
            lists = (
                self._agent.get_xfer_descs(_pieces(pool, part, starts, lengths), _memory_kind(pool))
                for pool, part in ((own, target), (theirs, source))
            )
            handle = self._agent.initialize_xfer("READ", *lists, peer)
            self._agent.transfer(handle)
        self._in_flight.add(handle)
        return handle

    def _has_ended(self, handle: Any) -> bool:
        state = "ERR"
        try:
            with _failing():
                state = self._agent.check_xfer_state(handle)
        finally:
            if state != "PROC":
                self._release(handle)
        if state == "ERR":
            raise TransferFailed("NIXL reported an error")
        return state == "DONE"

    def _release(self, handle: Any) -> None:
        self._in_flight.discard(handle)
        with suppress(TransferFailed), _failing():
            handle.release()

    def progress(self) -> bool:
        with suppress(TransferFailed), _failing():
            self._agent.get_new_notifs()
        return False

    def close(self) -> None:
        # Releasing a handle cancels nothing. Destroying the agent does.
        for handle in list(self._in_flight):
            self._release(handle)
        del self._agent.agent
