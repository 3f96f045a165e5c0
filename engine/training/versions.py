"""A promoted head on its way to the ranks, and the rule by which a rank changes to it."""

import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
NO_HEAD = 0


class PromotedHead(NamedTuple):
    version: int  # it only rises. A rollback promotes the earlier weights again
    arrays: dict[str, np.ndarray]  # which Ray shares without a copy; bfloat16 is held as int16


class Resumed(NamedTuple):
    """What a trainer starts from."""

    head: PromotedHead | None = None
    saved_version: int = NO_HEAD  # the newest that needs no saving


class HeadVersions(Generic[T]):
    """A rank first stages a head, beside the one that it drafts with. Only a plan or a new epoch makes it change."""

    def __init__(self, prepare: Callable[[PromotedHead], T], install: Callable[[T], None]) -> None:
        self.version = NO_HEAD
        self._prepare, self._install = prepare, install
        self._staged: dict[int, T] = {}
        self._newest, self._staging = NO_HEAD, threading.Lock()

    def stage(self, head: PromotedHead) -> None:
        """Call it from another thread, while no plan can name an earlier staged head. A late call does nothing."""
        with self._staging:
            if head.version > self._newest:
                self._staged.clear()
                self._staged[head.version] = self._prepare(head)
                self._newest = head.version

    def use(self, version: int) -> None:
        if version != self.version:
            self._install(self._staged.pop(version))
            self.version = version
