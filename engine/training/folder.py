"""The folder of promoted heads. Each appears whole or not at all, and several replicas may save to it."""

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from safetensors.torch import save
from torch import Tensor

from ...models.errors import StartupError
from ...models.weights.files import SINGLE_FILE
from ..capture.spool import open_private

FORMAT_VERSION = 1
LATEST = "latest"
_MANIFEST, _LOCK, _PARTIAL = "heads.json", ".lock", ".partial"
_HEAD = re.compile(r"head-(\d{6,})")


class _Manifest(msgspec.Struct):
    version: int
    model: str = ""
    method: str = ""


class SavedHead(NamedTuple):
    version: int
    path: Path


def write_private(path: Path, contents: bytes) -> None:
    with open_private(path, "wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


class HeadFolder:
    def __init__(self, directory: str, model: str, method: str) -> None:
        self.path, self._manifest = Path(directory), _Manifest(FORMAT_VERSION, model, method)

    def _refusal(self, problem: str) -> StartupError:
        return StartupError(f"option speculative_config.online_training.output_directory: {str(self.path)!r} {problem}")

    def _heads(self) -> list[SavedHead]:
        try:
            names = map(_HEAD.fullmatch, os.listdir(self.path))
        except FileNotFoundError:
            return []
        return sorted(SavedHead(int(each[1]), self.path / each[0]) for each in names if each)

    def newest(self) -> SavedHead | None:
        """It refuses a folder whose heads are another's, since saving would delete them in time."""
        try:
            # In this order, since another replica writes the manifest first.
            heads, has_latest = self._heads(), os.path.lexists(self.path / LATEST)
            if (self.path / _MANIFEST).exists():
                self._check(msgspec.json.decode((self.path / _MANIFEST).read_bytes(), type=_Manifest))
            elif heads or has_latest:
                raise self._refusal(
                    f"holds {heads[0].path.name if heads else LATEST}, but no {_MANIFEST}. Use another."
                )
        except OSError as error:
            raise self._refusal(f"cannot be read ({error.strerror}). Use another.") from None
        except msgspec.DecodeError as error:
            raise self._refusal(f"has a damaged {_MANIFEST} ({error}). Restore it, or use another.") from None
        return heads[-1] if heads else None

    def _check(self, found: _Manifest) -> None:
        if found.version != FORMAT_VERSION:
            raise self._refusal(
                f"has format version {found.version}, and this Outrider reads {FORMAT_VERSION}. Upgrade it."
            )
        if found != self._manifest:
            raise self._refusal(
                f"holds {found.method} heads for {found.model!r}. Use another. To go on from one of those heads, name "
                "it in speculative_config.model."
            )

    def create(self) -> None:
        """A full disk is left for the first save to report."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            open_private(self.path / _LOCK, "ab").close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise self._refusal(f"cannot be written to ({error.strerror}). Use another.") from None

    def save(self, version: int, settings: dict[str, Any], tensors: dict[str, Tensor], keep_last: int) -> Path:
        """It takes a higher number if another replica has got as far."""
        self.create()
        with self._locked() as partial:
            newest = self.newest()
            write_private(partial / _MANIFEST, msgspec.json.encode(self._manifest))
            os.replace(partial / _MANIFEST, self.path / _MANIFEST)
            (head := partial / "head").mkdir(0o700)
            write_private(head / "config.json", json.dumps(settings, indent=2).encode())
            write_private(head / SINGLE_FILE, save(tensors, {"format": "pt"}))
            path = head.rename(self.path / f"head-{max(version, newest.version + 1 if newest else 0):06}")
            (partial / LATEST).symlink_to(path.name)
            os.replace(partial / LATEST, self.path / LATEST)
            for old in self._heads()[:-keep_last]:
                old.path.rename(partial / old.path.name)
        return path

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        """Gives an empty folder for work in progress. What a dead writer left there is removed."""
        partial = self.path / _PARTIAL
        with open_private(self.path / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(0o700)
            try:
                yield partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)
