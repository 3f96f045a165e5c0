"""The output directory, which any number of ranks, replicas and runs fill together.

A record grows in its writer's own folder. Once whole it is staged: it takes the next number, under the directory's
lock. Staged records are published in batches, by whichever writer comes next, so they outlive their own.
"""

import fcntl
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from ...models.errors import StartupError
from ..config.capture import CaptureSpec
from .formats import FORMATS, replacing
from .spool import Record, Spool, open_private, read_record

VERSION = 1
_MANIFEST = "capture.json"
# At most what any format adds to the states.
_RECORD_OVERHEAD_BYTES, _TOKEN_OVERHEAD_BYTES = 4096, 32


class QuotaSpent(Exception):
    pass


class _Manifest(msgspec.Struct):
    version: int
    contents: dict[str, Any]  # what all its records have in common
    num_records: int = 0  # published
    batch_end: int = 0  # above `num_records` while a batch is being published
    used_bytes: int = 0


class Store:
    def __init__(self, spec: CaptureSpec) -> None:
        self._spec, self._options = spec, spec.options
        self.directory = Path(spec.options.output_directory)
        self._books = self.directory / ".outrider"
        self._own, self._staged = self._books / "writers" / uuid.uuid4().hex, self._books / "staged"
        self._format = FORMATS[spec.options.format](spec, self._own)
        self.used_bytes = 0

    def open(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        # Check first, so that we leave nothing in a directory that is not ours.
        if not (self.directory / _MANIFEST).exists() and not self._books.exists():
            self._refuse_others_files()
        for folder in (self._books, self._own.parent, self._staged):
            folder.mkdir(0o700, exist_ok=True)
        with self._locked():
            self._sweep()
            self._own.mkdir(0o700)
            sign_of_life = open_private(self._own / "lock", "ab")
            fcntl.flock(sign_of_life, fcntl.LOCK_EX)
            weakref.finalize(self, sign_of_life.close)
            manifest = self._check_manifest()
            # Counted anew, so that moving files away makes room.
            manifest.used_bytes = sum(path.stat().st_size for path in (*self._published(), *self._staged.glob("*/*")))
            self._write(manifest)
        self.publish(is_flush=True)

    def _published(self) -> Iterator[Path]:
        return (path for pattern in self._format.patterns for path in self.directory.glob(pattern))

    def _refuse_others_files(self) -> None:
        if path := next(self._published(), None):
            raise self._refusal(f"holds {str(path.relative_to(self.directory))!r}, which no {_MANIFEST} accounts for")

    def _refusal(self, problem: str) -> StartupError:
        name = "option save_hidden_states_config.output_directory"
        return StartupError(f"{name}: {str(self.directory)!r} {problem}. Choose another directory.")

    def _check_manifest(self) -> _Manifest:
        spec = self._spec
        contents = {
            "format": self._options.format,
            "file_prefix": self._options.file_prefix,
            "model": spec.model,
            "dtype": spec.dtype,
            "hidden_size": spec.hidden_size,
            "eagle3_layers_to_capture": sorted(self._options.eagle3_layers_to_capture or spec.layers),
        }
        try:
            manifest = self._read()
        except FileNotFoundError:
            self._refuse_others_files()
            return _Manifest(VERSION, contents)
        except msgspec.DecodeError as error:
            raise self._refusal(f"has a {_MANIFEST} that this Outrider cannot read ({error})") from None
        if manifest.version > VERSION:
            raise self._refusal(f"was written by a newer Outrider, in version {manifest.version} of {_MANIFEST}")
        for name, value in contents.items():
            if (stored := manifest.contents.get(name)) != value:
                raise self._refusal(f"holds a capture whose {name} is {stored!r}, and this one's is {value!r}")
        return manifest

    def _sweep(self) -> None:
        """Removes what dead writers had begun."""
        for folder in self._own.parent.iterdir():
            with suppress(BlockingIOError), open_private(folder / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open_private(self._books / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _read(self) -> _Manifest:
        return msgspec.json.decode((self.directory / _MANIFEST).read_bytes(), type=_Manifest)

    def _write(self, manifest: _Manifest) -> None:
        with replacing(self.directory / _MANIFEST, self._own) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)))
        self.used_bytes = manifest.used_bytes

    def check_room(self, size_bytes: int) -> None:
        quota_gib = self._options.disk_quota_gib
        if quota_gib and self.used_bytes + size_bytes > quota_gib * 2**30:
            raise QuotaSpent(f"disk_quota_gib, {quota_gib:g}, is spent")

    def new_spool(self) -> Spool:
        return Spool(self._own / uuid.uuid4().hex, self._format.parts, self._format.header_bytes)

    def _next_number(self, manifest: _Manifest) -> int:
        return max([manifest.num_records, *(int(name) + 1 for name in os.listdir(self._staged) if name.isdigit())])

    def stage(self, spool: Spool, record: Record) -> None:
        self._format.seal(spool.folder, record)
        size_bytes = sum((spool.folder / name).stat().st_size for name in self._format.parts)
        size_bytes += _RECORD_OVERHEAD_BYTES + _TOKEN_OVERHEAD_BYTES * len(record.token_ids)
        with self._locked():
            manifest = self._read()
            self.used_bytes = manifest.used_bytes
            self.check_room(size_bytes)
            manifest.used_bytes += size_bytes
            self._write(manifest)
            os.rename(spool.folder, self._staged / str(self._next_number(manifest)))

    def publish(self, is_flush: bool) -> None:
        """Publishes every full batch. A flush also publishes a last, short one."""
        interval = self._options.write_interval
        with self._locked():
            manifest = self._read()
            end = self._next_number(manifest)
            while (first := manifest.num_records) < end:
                # A batch that a dead writer began keeps its size, so its files keep their names.
                if manifest.batch_end == first:
                    if end - first < interval and not is_flush:
                        break
                    manifest.batch_end = min(end, first + interval)
                    self._write(manifest)
                folders = [self._staged / str(number) for number in range(first, manifest.batch_end)]
                self._format.publish(first, folders)
                self._note_keys([read_record(folder).key for folder in folders])
                manifest.num_records = manifest.batch_end
                self._write(manifest)
            self._clear_staged(manifest)

    def _clear_staged(self, manifest: _Manifest) -> None:
        for folder in self._staged.iterdir():
            if folder.name.isdigit() and int(folder.name) < manifest.num_records:
                shutil.rmtree(folder, ignore_errors=True)

    def _note_keys(self, keys: list[str]) -> None:
        with open_private(self._books / "keys", "ab") as file:
            # The break comes first, in case the last line is torn.
            file.write("".join(f"\n{key}" for key in keys if key).encode())

    def keys(self) -> set[str]:
        """Those of the published records that have one."""
        path = self._books / "keys"
        return set(path.read_text().split()) if path.exists() else set()
