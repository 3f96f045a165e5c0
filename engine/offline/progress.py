"""The progress bar of one call of `LLM`."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

from tqdm.auto import tqdm

from ..requests.types import Output, Request

UseTqdm = bool | Callable[..., Any]


class Progress:
    """Counts a prompt once all its `n` requests have ended."""

    def __init__(self, use_tqdm: UseTqdm, families: list[list[Request]]) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        settings = {"total": len(families), "desc": "Processed prompts", "unit": "prompt", "smoothing": 0}
        self._bar = make(**settings) if use_tqdm and families else None
        self._family_of = {request.request_id: index for index, family in enumerate(families) for request in family}
        self._num_open = Counter(self._family_of.values())
        self._num_tokens, self._began_s = 0, time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def note(self, whole: Output) -> None:
        family = self._family_of[whole.request_id]
        self._num_open[family] -= 1
        self._num_tokens += len(whole.token_ids)
        if self._bar is not None and not self._num_open[family]:
            self._bar.postfix = f"{self._num_tokens / (time.perf_counter() - self._began_s):.1f} output tokens/s"
            self._bar.update(1)
