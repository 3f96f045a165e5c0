"""Reads safetensors files, with threads that stay ahead of the loader.

The library maps each file and reads a tensor page by page as it is copied, so the disk would wait for the device.
"""

import math
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor

from ..errors import StartupError
from .stored import DTYPES, Span, Stored

_LENGTH_BYTES = 8
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_THREADS = 8
# A thread's task: a piece of a large tensor, or many small ones.
_TASK_BYTES = 4 * 2**20
# Linux takes up to 1,024 in one call.
_MAX_BUFFERS = 1024
_AHEAD_BYTES = 256 * 2**20
# torch keeps pinned memory for reuse, so a rare large tensor would hold on to a lot of it.
_MAX_PINNED_BYTES = 32 * 2**20


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]


class _Piece(NamedTuple):
    path: Path
    offset: int
    buffer: memoryview


def _unreadable(path: Path, cause: object) -> StartupError:
    return StartupError(
        f"cannot read the weights in {path} ({cause}). Supply a whole safetensors checkpoint, or set load_format to "
        "'dummy' for random weights."
    )


def _close_all(descriptors: dict[Path, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class SafetensorsReader:
    """Each file is opened once, and stays open until a load ends."""

    def __init__(self, pins_memory: bool = False) -> None:
        """A copy to a GPU from pinned memory does not hold up the loader."""
        self._pins_memory = pins_memory
        self._descriptors: dict[Path, int] = {}
        self._identities: dict[Path, tuple[int, int]] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        self._threads: ThreadPoolExecutor | None = None
        self._planned: deque[Span] = deque()
        self._started: OrderedDict[Span, tuple[Tensor, list[Future[None]]]] = OrderedDict()
        self._started_bytes = 0

    def _open(self, path: Path) -> int:
        if path not in self._descriptors:
            try:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
            except OSError as error:
                raise _unreadable(path, error) from None
            # An expert that moves is read long after the others.
            status = os.fstat(self._descriptors[path])
            if self._identities.setdefault(path, found := (status.st_size, status.st_mtime_ns)) != found:
                os.close(self._descriptors.pop(path))
                raise _unreadable(path, "it has changed since the model was loaded")
        return self._descriptors[path]

    def header(self, path: Path) -> list[Stored]:
        header_bytes = int.from_bytes(self.read(Span(path, 0, _LENGTH_BYTES)).numpy().data, "little")
        start, file_bytes = _LENGTH_BYTES + header_bytes, os.fstat(self._open(path)).st_size
        if header_bytes > _MAX_HEADER_BYTES or start > file_bytes:
            raise _unreadable(path, "it does not start with a whole header")
        try:
            raw = msgspec.json.decode(self.read(Span(path, _LENGTH_BYTES, header_bytes)).numpy().data, type=dict)
            raw.pop("__metadata__", None)
            entries = msgspec.convert(raw, dict[str, _HeaderEntry])
        except msgspec.DecodeError as error:
            raise _unreadable(path, error) from None
        tensors, end = [], 0
        for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            begin, size_bytes = end, entry.data_offsets[1] - end
            is_sized = entry.dtype not in DTYPES or size_bytes == math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
            if entry.data_offsets[0] != begin or not is_sized:
                raise _unreadable(path, f"the header has wrong offsets for {key}")
            tensors.append(Stored(key, entry.shape, entry.dtype, Span(path, start + begin, size_bytes)))
            end += size_bytes
        if start + end != file_bytes:
            raise _unreadable(path, f"it has {file_bytes} bytes, and its header describes {start + end}")
        return tensors

    @contextmanager
    def reading_ahead(self, spans: Iterable[Span]) -> Iterator[None]:
        """`spans` are in the order in which they will be read. Any other span can be read too, without that help."""
        self._planned, self._threads = deque(dict.fromkeys(spans)), ThreadPoolExecutor(_THREADS, "read-weights")
        try:
            self._read_ahead()
            yield
        finally:
            self._threads.shutdown(cancel_futures=True)
            self._planned.clear()
            self._started.clear()
            self._started_bytes = 0
            _close_all(self._descriptors)

    def read(self, span: Span) -> Tensor:
        """The bytes, in a tensor that is the caller's own."""
        if span not in self._started:
            buffer, pieces = self._allocate(span)
            self._fill(pieces)
            return buffer
        # Spans that the loader has skipped must not hold the window shut.
        while True:
            oldest, (buffer, tasks) = self._started.popitem(last=False)
            self._started_bytes -= oldest.size_bytes
            if oldest == span:
                break
        self._read_ahead()
        for task in tasks:
            task.result()
        return buffer

    def _allocate(self, span: Span) -> tuple[Tensor, list[_Piece]]:
        self._open(span.path)
        is_pinned = self._pins_memory and self._threads is not None and span.size_bytes <= _MAX_PINNED_BYTES
        buffer = torch.empty(span.size_bytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        view, starts = buffer.numpy().data, range(0, span.size_bytes, _TASK_BYTES)
        return buffer, [_Piece(span.path, span.offset + first, view[first : first + _TASK_BYTES]) for first in starts]

    def _read_ahead(self) -> None:
        assert self._threads is not None
        while self._planned and self._started_bytes + _TASK_BYTES <= _AHEAD_BYTES:
            small: list[_Piece] = []
            tasks: list[Future[None]] = []
            limit_bytes = self._started_bytes + _TASK_BYTES
            while self._planned and self._started_bytes < limit_bytes and len(small) < _MAX_BUFFERS:
                span = self._planned.popleft()
                buffer, pieces = self._allocate(span)
                self._started[span] = buffer, tasks
                self._started_bytes += span.size_bytes
                tasks += [self._threads.submit(self._fill, [piece]) for piece in pieces[:-1]]
                small += pieces[-1:]
            tasks.append(self._threads.submit(self._fill, small))

    def _fill(self, pieces: list[_Piece]) -> None:
        """Neighbours in a file are read in one call, since each call has to win the GIL back."""
        runs: list[tuple[Path, int, list[memoryview]]] = []
        end = None
        for path, offset, buffer in sorted(pieces, key=lambda piece: piece.offset):
            if (path, offset) != end:
                runs.append((path, offset, []))
            runs[-1][2].append(buffer)
            end = path, offset + len(buffer)
        for run in runs:
            self._fill_run(*run)

    def _fill_run(self, path: Path, offset: int, buffers: list[memoryview]) -> None:
        while buffers:
            try:
                count = os.preadv(self._descriptors[path], buffers, offset)
            except OSError as error:
                raise _unreadable(path, error) from None
            if not count:
                raise _unreadable(path, "it ends too early")
            offset += count
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]
