"""One record's files, which grow as its request runs."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from ..requests.types import Capture

_RECORD_FILE = "record.json"
# Gathering a decoding request's rows saves most system calls.
_BUFFER_BYTES = 2**19


class Record(msgspec.Struct):
    token_ids: list[int]
    loss_spans: list[tuple[int, int]]
    key: str

    def loss_mask(self) -> np.ndarray:
        mask = np.zeros(len(self.token_ids), bool)
        for start, end in self.loss_spans:
            mask[start:end] = True
        return mask


def read_record(folder: Path) -> Record:
    return msgspec.json.decode((folder / _RECORD_FILE).read_bytes(), type=Record)


def open_private(path: Path, mode: str) -> BinaryIO:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # type: ignore[return-value]


class Spool:
    """Each of `parts` is a file that takes some of a row's states, after `header_bytes` of room."""

    def __init__(self, folder: Path, parts: dict[str, slice], header_bytes: int) -> None:
        folder.mkdir(0o700)
        self.folder, self._parts, self._header_bytes = folder, parts, header_bytes
        self._buffers = {name: bytearray(header_bytes) for name in parts}
        self._row_bytes: dict[str, int] = {}
        self._token_ids: list[int] = []

    @property
    def size_bytes(self) -> int:
        return len(self._token_ids) * sum(self._row_bytes.values())

    def add(self, position: int, token_ids: list[int], rows: np.ndarray) -> bool:
        """`rows` is [tokens, states, bytes]. False if they would leave a gap."""
        # A request that was preempted computes its rows again.
        num_known = len(self._token_ids) - position
        if num_known < 0:
            return False
        self._token_ids += token_ids[num_known:]
        for name, states in self._parts.items():
            part, buffer = rows[num_known:, states], self._buffers[name]
            self._row_bytes[name] = rows[0, states].nbytes
            if len(buffer) + part.nbytes < _BUFFER_BYTES:
                buffer += part.tobytes()
            else:
                self._write(name, np.ascontiguousarray(part).data)
        return True

    def _write(self, name: str, more: memoryview | bytes = b"") -> None:
        with open_private(self.folder / name, "ab") as file:
            file.write(self._buffers[name])
            file.write(more)
        self._buffers[name].clear()

    def close(self, token_ids: list[int], capture: Capture) -> Record | None:
        """Keeps the rows of these tokens. None if it lacks one."""
        if self._token_ids[: len(token_ids)] != token_ids:
            return None
        for name, row_bytes in self._row_bytes.items():
            self._write(name)
            os.truncate(self.folder / name, self._header_bytes + len(token_ids) * row_bytes)
        record = Record(token_ids, capture.loss_spans, capture.key)
        with open_private(self.folder / _RECORD_FILE, "wb") as file:
            file.write(msgspec.json.encode(record))
        return record

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
