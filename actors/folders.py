"""Private folders for Unix sockets. A killed process cannot remove its own, so the next one on that host does."""

import fcntl
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "outrider-run-"
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class SocketFolder:
    """Each process that uses the folder holds a shared lock on it, which the system releases at its death."""

    def __init__(self, path: Path | None = None) -> None:
        """With `path`, shares another process's folder, or makes one of that name on this host."""
        self.path = path or Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(6))
        while not self._lock():
            pass
        _remove_abandoned(self.path.parent)

    def _lock(self) -> bool:
        """False if another process removed the new folder as abandoned."""
        self.path.mkdir(0o700, exist_ok=True)
        try:
            self._descriptor = os.open(self.path, _AS_FOLDER)
        except FileNotFoundError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return True
        os.close(self._descriptor)
        return False

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        _remove_abandoned(self.path.parent)


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        # Those that are in use, or are another user's, raise.
        with suppress(OSError):
            descriptor = os.open(path, _AS_FOLDER)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)
