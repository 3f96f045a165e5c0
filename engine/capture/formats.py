"""The files that each trainer reads. Publishing the same records twice gives the same files."""

import json
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..config.capture import FINAL, CaptureSpec
from .spool import Record, open_private, read_record

_SAFETENSORS_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_SHARD_ROWS = 1024


@contextmanager
def replacing(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    """Writes a file atomically."""
    draft = scratch / "draft"
    try:
        with open_private(draft, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class Format(ABC):
    parts: dict[str, slice]  # a spool's files, and the states of a row that each takes
    header_bytes = 0
    patterns: tuple[str, ...]  # of the names that it writes

    def __init__(self, spec: CaptureSpec, scratch: Path) -> None:
        self._spec, self._scratch = spec, scratch
        self._directory, self._prefix = Path(spec.options.output_directory), spec.options.file_prefix
        self._dtype: torch.dtype = getattr(torch, spec.dtype)

    def seal(self, folder: Path, record: Record) -> None:  # noqa: B027
        """Completes a closed spool."""

    @abstractmethod
    def publish(self, first: int, folders: list[Path]) -> None:
        """Takes sealed spools, numbered from `first`."""


class Speculators(Format):
    """A spool is already the safetensors file, which the library could write only from memory."""

    header_bytes = 256
    patterns = ("hidden_states/*", "state.json", "dataset_info.json", "*.arrow")

    def __init__(self, spec: CaptureSpec, scratch: Path) -> None:
        super().__init__(spec, scratch)
        self.parts = {"states": slice(None)}

    def seal(self, folder: Path, record: Record) -> None:
        ids = np.array(record.token_ids, "<i8")
        shape = [len(ids), len(self._spec.states), self._spec.hidden_size]
        end = int(np.prod(shape)) * self._dtype.itemsize
        tensors = {
            "hidden_states": {"dtype": _SAFETENSORS_DTYPES[self._spec.dtype], "shape": shape, "data_offsets": [0, end]},
            "token_ids": {"dtype": "I64", "shape": [len(ids)], "data_offsets": [end, end + ids.nbytes]},
        }
        room = self.header_bytes - 8
        with open(folder / "states", "r+b") as file:
            file.write(struct.pack("<Q", room) + json.dumps(tensors).encode().ljust(room))
            file.seek(0, os.SEEK_END)
            file.write(ids.tobytes())

    def publish(self, first: int, folders: list[Path]) -> None:
        states = self._directory / "hidden_states"
        states.mkdir(0o700, exist_ok=True)
        for number, folder in enumerate(folders, first):
            with suppress(FileNotFoundError):  # moved by a writer that then died
                os.rename(folder / "states", states / f"hs_{number}.safetensors")
        end = first + len(folders)
        starts = range(0, end, _SHARD_ROWS)
        for start in starts[first // _SHARD_ROWS :]:
            own = folders[max(0, start - first) : start + _SHARD_ROWS - first]
            self._extend_shard(start, max(0, first - start), list(map(read_record, own)))
        # What `datasets.load_from_disk` reads. Its `save_to_disk` cannot add to a dataset.
        state: dict[str, Any] = {
            "_data_files": [{"filename": _shard_name(start)} for start in starts],
            "_fingerprint": f"outrider-{end}",
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": "torch",
            "_output_all_columns": False,
            "_split": None,
        }
        for name, content in (("dataset_info.json", {}), ("state.json", state)):
            with replacing(self._directory / name, self._scratch) as file:
                file.write(json.dumps(content).encode())

    def _extend_shard(self, start: int, num_kept: int, records: list[Record]) -> None:
        import pyarrow as pa

        columns = {
            "input_ids": pa.array([each.token_ids for each in records], pa.list_(pa.int32())),
            "loss_mask": pa.array([each.loss_mask() for each in records], pa.list_(pa.bool_())),
            "seq_len": pa.array([len(each.token_ids) for each in records], pa.int64()),
        }
        path, table = self._directory / _shard_name(start), pa.table(columns)
        if num_kept:
            table = pa.concat_tables([pa.ipc.open_stream(path.read_bytes()).read_all()[:num_kept], table])
        with replacing(path, self._scratch) as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table.combine_chunks())


def _shard_name(start: int) -> str:
    return f"data-{start // _SHARD_ROWS:05}.arrow"


class _TorchFormat(Format):
    """The states are mapped from the spools, so that saving them takes only memory that the kernel can reclaim."""

    def _read(self, folder: Path) -> dict[str, Tensor]:
        record = read_record(folder)
        tensors = {"input_ids": torch.tensor(record.token_ids), "loss_mask": torch.tensor(record.loss_mask()).long()}
        for name in self.parts:
            size = (folder / name).stat().st_size // self._dtype.itemsize
            values = torch.from_file(str(folder / name), shared=False, size=size, dtype=self._dtype)
            tensors[name] = values.view(len(record.token_ids), -1)
        return tensors

    def _save(self, content: Any, name: str) -> None:
        with replacing(self._directory / name, self._scratch) as file:
            torch.save(content, file)


class TensorRtLlm(_TorchFormat):
    def __init__(self, spec: CaptureSpec, scratch: Path) -> None:
        super().__init__(spec, scratch)
        self.patterns, self.parts = (f"{self._prefix}_*.pt",), {"hidden_state": slice(-1, None)}
        if spec.layers:
            # As there, naming -1 puts the final state behind the others too.
            names_final = FINAL in (spec.options.eagle3_layers_to_capture or ())
            self.parts["aux_hidden_states"] = slice(None if names_final else -1)

    def publish(self, first: int, folders: list[Path]) -> None:
        records = [{"id": number, **self._read(folder)} for number, folder in enumerate(folders, first + 1)]
        self._save(records, f"{self._prefix}_{first + len(folders)}.pt")


class SpecForge(_TorchFormat):
    def __init__(self, spec: CaptureSpec, scratch: Path) -> None:
        super().__init__(spec, scratch)
        self.patterns = (f"{self._prefix}_*.ckpt",)
        self.parts = {"aux_hidden_state": slice(-1), "hidden_state": slice(-1, None)}

    def publish(self, first: int, folders: list[Path]) -> None:
        for number, folder in enumerate(folders, first):
            tensors = {name: each[None] if name in self.parts else each for name, each in self._read(folder).items()}
            self._save(tensors, f"{self._prefix}_{number}.ckpt")


FORMATS: dict[str, type[Format]] = {"speculators": Speculators, "trtllm": TensorRtLlm, "specforge": SpecForge}
