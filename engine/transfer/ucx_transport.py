"""Reads through ucxx, which can only send and receive: the reader asks for each chunk, and the holder sends it."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from .chunks import Chunk, Limits, Part
from .protocol import Pool, TransferFailed
from .transport import Transport

os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
# Without it, UCX would pass over shared memory, as unable to notice a dead peer.
os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")

from ucxx._lib import libucxx
from ucxx._lib.arr import Array
from ucxx.exceptions import UCXError

_WISH_TAG = libucxx.UCXXTag(0)
_MOST_READERS = 1024


class _Wish(msgspec.Struct, array_like=True):
    contact: bytes
    tag: int
    pool: str
    layers: tuple[int, int]
    cells: bytes
    heads: tuple[int, int]


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except UCXError as error:
        raise TransferFailed(f"UCX reported {type(error).__name__}") from None


def as_buffer(tensor: Tensor) -> Any:
    """As bytes, since neither array interface knows bfloat16."""
    flat = tensor.flatten().view(torch.uint8)
    if not flat.is_cuda:
        return Array(flat.numpy())
    return Array(SimpleNamespace(__cuda_array_interface__=flat.__cuda_array_interface__, tensor=flat))


def _has_ended(request: Any) -> bool:
    if request.completed:
        request.check_error()
    return request.completed


class UcxTransport(Transport):
    LIMITS = Limits(size_bytes=8 * 2**20, pieces=2**20)

    def __init__(self, tensors: Mapping[str, Tensor], pools: Mapping[str, Pool], backends: list[str]) -> None:
        super().__init__(tensors, pools, backends)
        self._worker = libucxx.UCXWorker(libucxx.UCXContext({}, (libucxx.Feature.TAG,)))
        self._readers: dict[bytes, Any] = {}
        self._peers: set[Any] = set()
        # UCX keeps no buffer alive, so each request has its own beside it.
        self._wishes: list[tuple[Any, bytearray]] = []
        self._posted: list[tuple[Any, Any]] = []
        self.contact = self._worker.address.tobytes()

    def connect(self, contact: bytes) -> Any:
        with _failing():
            address = libucxx.UCXAddress.create_from_buffer(contact)
            self._peers.add(peer := self._worker.create_endpoint_from_worker_address(address, True))
        return peer

    def disconnect(self, peer: Any) -> None:
        self._peers.discard(peer)
        peer.close_blocking()

    def _view(self, part: Part) -> Tensor:
        layers, heads = part.layers, part.heads
        return self.tensors[part.pool][layers.start : layers.stop, :, heads.start : heads.stop]

    def _in_place(self, part: Part) -> Tensor | None:
        """The part itself, if it lies in one piece."""
        view = self._view(part)[:, part.cells[0] : part.cells[0] + len(part.cells)]
        return view if view.is_contiguous() and (np.diff(part.cells) == 1).all() else None

    def _post(self, call: Callable[..., Any], buffer: Any, tag: Any) -> Any:
        self._posted.append((request := call(buffer, tag), buffer))
        return request

    def read(self, peer: Any, chunk: Chunk) -> Callable[[], bool]:
        source, target, tag = chunk.source, chunk.target, 1 + secrets.randbits(63)
        view, in_place = self._view(target), self._in_place(target)
        landing = view.new_empty(len(view), len(target.cells), *view.shape[2:]) if in_place is None else in_place
        layers, heads = ((each.start, each.stop) for each in (source.layers, source.heads))
        wish = _Wish(self.contact, tag, source.pool, layers, source.cells.tobytes(), heads)
        with _failing():
            receiving = self._post(peer.tag_recv, as_buffer(landing), libucxx.UCXXTag(tag))
            self._post(peer.tag_send, Array(msgspec.msgpack.encode(wish)), _WISH_TAG)

        def has_ended() -> bool:
            with _failing():
                if not _has_ended(receiving):
                    return False
            if in_place is None:
                view.index_copy_(1, torch.from_numpy(target.cells).to(view.device), landing)
                _settle(view)
            return True

        return has_ended

    def progress(self) -> None:
        self._worker.progress()
        while (probe := self._worker.tag_probe(_WISH_TAG, remove=True)).matched:
            text = bytearray(probe.length)
            self._wishes.append((self._worker.tag_recv_with_handle(Array(text), probe), text))
        for request, text in [each for each in self._wishes if each[0].completed]:
            self._wishes.remove((request, text))
            # A reader that has gone, or asks for what is not there, runs into its own deadline.
            with suppress(TransferFailed, ValueError, LookupError), _failing():
                request.check_error()
                self._grant(msgspec.msgpack.decode(text, type=_Wish))
        self._posted = [each for each in self._posted if not each[0].completed]

    def _grant(self, wish: _Wish) -> None:
        part = Part(wish.pool, range(*wish.layers), np.frombuffer(wish.cells, np.int64).copy(), range(*wish.heads))
        if part.cells.min() < 0 or part.cells.max() >= self.pools[part.pool].shape[1]:
            return
        if (packed := self._in_place(part)) is None:
            view = self._view(part)
            packed = view.index_select(1, torch.from_numpy(part.cells).to(view.device))
            _settle(view)
        self._post(self._reader(wish.contact).tag_send, as_buffer(packed), libucxx.UCXXTag(wish.tag))

    def _reader(self, contact: bytes) -> Any:
        reader = self._readers.pop(contact, None)
        if reader is None or not reader.alive:
            for gone in [key for key, each in self._readers.items() if not each.alive]:
                self.disconnect(self._readers.pop(gone))
            if len(self._readers) >= _MOST_READERS:
                self.disconnect(self._readers.pop(next(iter(self._readers))))
            self._peers.discard(reader)
            reader = self.connect(contact)
        self._readers[contact] = reader
        return reader

    def close(self) -> None:
        for peer in list(self._peers):
            self.disconnect(peer)
        self._worker.cancel_inflight_requests()
        self._readers, self._wishes, self._posted = {}, [], []
        del self._worker


def _settle(tensor: Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()
