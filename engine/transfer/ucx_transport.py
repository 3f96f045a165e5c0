"""Reads through ucxx, which has only send and receive: the reader asks for each chunk, and the other side sends it."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from .chunks import Chunk, Limits, Part
from .protocol import Pool, TransferFailed
from .transport import Transport, finish_copies

os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
# Without it, UCX would pass over shared memory, as unable to notice a dead peer.
os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")

from ucxx._lib import libucxx
from ucxx._lib.arr import Array
from ucxx.exceptions import UCXError

_REQUEST_TAG = libucxx.UCXXTag(0)
_MAX_READERS = 1024
_LONGEST_SPIN_S = 0.001
_MIN_LAYER_BYTES = 2**17


class _ChunkRequest(msgspec.Struct, array_like=True):
    contact: bytes
    first_tag: int
    pool: str
    layers: tuple[int, int]
    runs: list[tuple[int, int]]  # ranges of slots
    heads: tuple[int, int]


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except UCXError as error:
        raise TransferFailed(f"UCX reported {type(error).__name__}") from None


def _as_bytes(tensor: Tensor) -> Any:
    """Neither array interface knows bfloat16."""
    flat = tensor.flatten().view(torch.uint8)
    return flat if flat.is_cuda else flat.numpy()


def as_buffer(tensor: Tensor) -> Any:
    return Array(_as_bytes(tensor))


def _runs_of(slots: np.ndarray) -> list[tuple[int, int]]:
    starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1)
    return list(zip(slots[starts].tolist(), (slots[np.roll(starts, -1) - 1] + 1).tolist(), strict=True))


class UcxTransport(Transport):
    LIMITS: ClassVar = {"cpu": Limits(2**24, staged_bytes=2**24), "cuda": Limits(2**26, staged_bytes=2**26)}

    def __init__(self, tensors: Mapping[str, Tensor], pools: Mapping[str, Pool], backends: list[str]) -> None:
        super().__init__(tensors, pools, backends)
        self._worker = libucxx.UCXWorker(libucxx.UCXContext({}, (libucxx.Feature.TAG,)))
        self._bytes = {name: _as_bytes(tensor) for name, tensor in tensors.items()}
        self._readers: dict[bytes, Any] = {}
        self._peers: set[Any] = set()
        # UCX keeps no buffer alive, so each request has its own beside it.
        self._chunk_requests: list[tuple[Any, bytearray]] = []
        self._posted: list[tuple[Any, Any]] = []
        self._last_event_s = 0.0
        self.contact = self._worker.address.tobytes()

    def connect(self, contact: bytes) -> Any:
        with _failing():
            address = libucxx.UCXAddress.create_from_buffer(contact)
            self._peers.add(peer := self._worker.create_endpoint_from_worker_address(address, True))
        return peer

    def disconnect(self, peer: Any) -> None:
        self._peers.discard(peer)
        peer.close_blocking()

    def _post(self, call: Callable[..., Any], buffer: Any, tag: Any) -> Any:
        self._posted.append((request := call(buffer, tag), buffer))
        return request

    def _messages(self, part: Part) -> Iterator[tuple[Part, Any]]:
        """Both sides cut a chunk into the same messages.

        Each comes with its buffer in the pool, if that is contiguous.
        """
        pool, count = self.pools[part.pool], len(part.slots)
        _, num_slots, num_heads, width = pool.shape
        size_bytes = count * len(part.heads) * width * pool.item_bytes
        if size_bytes < _MIN_LAYER_BYTES:
            yield part, None
            return
        is_one_piece = len(part.heads) == num_heads and (np.diff(part.slots) == 1).all()
        for layer in part.layers:
            start = (layer * num_slots + int(part.slots[0])) * (size_bytes // count)
            in_place = Array(self._bytes[part.pool][start : start + size_bytes]) if is_one_piece else None
            yield part._replace(layers=range(layer, layer + 1)), in_place

    def read(self, peer: Any, chunk: Chunk) -> Callable[[], bool]:
        source, first_tag = chunk.source, 1 + secrets.randbits(62)
        layers, heads = ((each.start, each.stop) for each in (source.layers, source.heads))
        wanted = _ChunkRequest(self.contact, first_tag, source.pool, layers, _runs_of(source.slots), heads)
        requests, packs = [], []
        with _failing():
            for tag, (part, buffer) in enumerate(self._messages(chunk.target), first_tag):
                if buffer is None:
                    view = self._view(part)
                    packs.append((landing := view.new_empty(len(view), len(part.slots), *view.shape[2:]), part))
                    buffer = as_buffer(landing)
                requests.append(self._post(peer.tag_recv, buffer, libucxx.UCXXTag(tag)))
            self._post(peer.tag_send, Array(msgspec.msgpack.encode(wanted)), _REQUEST_TAG)

        def has_ended() -> bool:
            if not all(request.completed for request in requests):
                return False
            with _failing():
                for request in requests:
                    request.check_error()
            for pack in packs:
                self._unpack(*pack)
            return True

        return has_ended

    def progress(self) -> bool:
        if self._worker.progress_once():
            self._last_event_s = time.monotonic()
            self._worker.progress()
        while (probe := self._worker.tag_probe(_REQUEST_TAG, remove=True)).matched:
            text = bytearray(probe.length)
            self._chunk_requests.append((self._worker.tag_recv_with_handle(Array(text), probe), text))
        for request, text in [each for each in self._chunk_requests if each[0].completed]:
            self._chunk_requests.remove((request, text))
            # A reader that has gone, or asks for what is not there, runs into its own deadline.
            with suppress(TransferFailed, msgspec.DecodeError, ValueError, LookupError), _failing():
                request.check_error()
                self._grant(msgspec.msgpack.decode(text, type=_ChunkRequest))
        self._posted = [each for each in self._posted if not each[0].completed]
        # Both processes take turns to copy, so keep polling.
        return bool(self._posted) and time.monotonic() - self._last_event_s < _LONGEST_SPIN_S

    def _grant(self, wanted: _ChunkRequest) -> None:
        if not all(0 <= start < stop <= self.pools[wanted.pool].shape[1] for start, stop in wanted.runs):
            return
        slots, reader = np.concatenate([np.arange(*run) for run in wanted.runs]), self._reader(wanted.contact)
        whole = Part(wanted.pool, range(*wanted.layers), slots, range(*wanted.heads))
        for tag, (part, buffer) in enumerate(self._messages(whole), wanted.first_tag):
            if buffer is None:
                view = self._view(part)
                finish_copies(packed := view.index_select(1, torch.from_numpy(slots).to(view.device)))
                buffer = as_buffer(packed)
            self._post(reader.tag_send, buffer, libucxx.UCXXTag(tag))

    def _reader(self, contact: bytes) -> Any:
        reader = self._readers.pop(contact, None)
        if reader is None or not reader.alive:
            for gone in [key for key, each in self._readers.items() if not each.alive]:
                self.disconnect(self._readers.pop(gone))
            if len(self._readers) >= _MAX_READERS:
                self.disconnect(self._readers.pop(next(iter(self._readers))))
            self._peers.discard(reader)
            reader = self.connect(contact)
        self._readers[contact] = reader
        return reader

    def close(self) -> None:
        for peer in list(self._peers):
            self.disconnect(peer)
        self._worker.cancel_inflight_requests()
        self._readers, self._chunk_requests, self._posted = {}, [], []
        del self._worker
