"""Saves the newest head from a thread, so that a full or stuck disk stops only the saving."""

import errno
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

from ...models.errors import StartupError
from ..config.training import TrainingSpec
from .arrays import to_tensor
from .folder import HeadFolder
from .versions import PromotedHead

logger = logging.getLogger(__name__)

_RETRY_S = 60.0


class Saver:
    def __init__(self, folder: HeadFolder, spec: TrainingSpec, saved_version: int) -> None:
        self.saved_version, self.num_failures = saved_version, 0
        self.fails_next = False  # for drills
        self._folder, self._spec = folder, spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._job: Future[None] | None = None
        self._tried_version, self._retry_s = saved_version, 0.0

    def offer(self, head: PromotedHead) -> None:
        """Call it again and again. It never waits."""
        is_due = head.version > self._tried_version or time.monotonic() >= self._retry_s
        if head.version > self.saved_version and is_due and (self._job is None or self._job.done()):
            if self._job:
                self._job.result()
            self._tried_version, self._job = head.version, self._thread.submit(self._save, head)

    def _save(self, head: PromotedHead) -> None:
        try:
            if self.fails_next:
                self.fails_next = False
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            tensors = {name: to_tensor(each) for name, each in head.arrays.items()}
            self._folder.save(head.version, self._spec.settings, tensors, self._spec.options.keep_last)
            self.saved_version = head.version
        except (OSError, StartupError) as error:
            self._retry_s, self.num_failures = time.monotonic() + _RETRY_S, self.num_failures + 1
            logger.warning(
                "Head %d is in use, but could not be saved in %r: %s", head.version, str(self._folder.path), error
            )
