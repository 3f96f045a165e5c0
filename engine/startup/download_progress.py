"""Shows a download from the Hub: as bars on a terminal, and elsewhere in the log."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from .stages import Download

# Configs and tokenizers come in a moment.
SHOWN_BYTES = 32 * 2**20


def progress_bar_for(model: str) -> type[tqdm]:
    """The Hub makes several bars of this class. Of those that count bytes, the last is of the bytes on disk."""
    byte_bars: list[tqdm] = []

    class ProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The delay keeps it silent for files that are already cached.
            super().__init__(*args, **{**kwargs, "delay": 2})
            self._download: Download | None = None
            if kwargs.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: Any = 1) -> Any:
            if self.disable and byte_bars and byte_bars[-1] is self:
                self._log(n or 0)
            return super().update(n)

        def _log(self, size_bytes: int) -> None:
            with self.get_lock():
                if self._download is None and (self.total or 0) >= SHOWN_BYTES:
                    self._download, size_bytes = Download(f"Downloading {model}"), self.n + size_bytes
                if self._download:
                    self._download.total = self.total
                    self._download.advance(size_bytes)
                else:
                    self.n += size_bytes

    return ProgressBar
