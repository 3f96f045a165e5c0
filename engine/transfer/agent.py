"""The transfer thread beside a KV cache. It reads from other engines' caches, and serves reads of its own."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config.transfer import CONNECTORS, TransferOptions
from .chunks import Chunk
from .protocol import AgentMetadata, TransferFailed
from .transport import Transport, describe

_IDLE_POLL_S = 0.01
_BUSY_POLL_S = 50e-6
# For each peer. That bounds the buffers, and a frozen peer delays no other.
_CHUNKS_IN_FLIGHT = 3
_MAX_IDLE_PEERS = 256


class Outcome(NamedTuple):
    """After this, nothing more is written for the job."""

    job_id: str
    size_bytes: int
    failure: str


@dataclass
class _Job:
    chunks: Iterator[Chunk]
    upcoming: Chunk | None = None
    in_flight: list[tuple[Chunk, Callable[[], bool]]] = field(default_factory=list)
    size_bytes: int = 0
    failure: str = ""
    failed_s: float = 0.0

    def fail(self, failure: str) -> None:
        if not self.failure:
            self.chunks, self.upcoming, self.failure, self.failed_s = iter(()), None, failure, time.monotonic()


class TransferAgent:
    def __init__(self, options: TransferOptions, tensors: Mapping[str, tuple[Tensor, int]]) -> None:
        """Takes each pool's tensor and its first KV head. Returns once they are registered."""
        self.pools = {name: describe(*each) for name, each in tensors.items()}
        self.outcomes: deque[Outcome] = deque()
        self._is_read_from = False
        self.last_turn_s = time.monotonic()
        self._options, self._tensors = options, {name: tensor for name, (tensor, _) in tensors.items()}
        self._commands: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._jobs: dict[str, _Job] = {}
        self._peers: dict[bytes, Any] = {}  # by address, least recently used first
        self._failed_peers: set[bytes] = set()
        self._num_in_flight: Counter[bytes] = Counter()
        self._opened: Future[None] = Future()
        self.ended: Future[None] = Future()
        threading.Thread(target=self._run, name="kv-agent", daemon=True).start()
        self._opened.result()

    def begin(self, job_id: str, chunks: Iterator[Chunk]) -> None:
        self._commands.put(partial(self._jobs.__setitem__, job_id, _Job(chunks)))

    def abandon(self, job_id: str) -> None:
        self._commands.put(partial(self._abandon, job_id))

    def expect_readers(self, is_read_from: bool) -> None:
        """Some transports advance only as fast as the side that is read polls."""
        self._is_read_from = is_read_from
        self._commands.put(lambda: None)

    def close(self) -> None:
        self._commands.put(None)
        self.ended.exception()

    def _abandon(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.fail("it was abandoned")

    def _run(self) -> None:
        try:
            if (device := next(iter(self._tensors.values())).device).type == "cuda":
                # A stream of its own, so that a copy waits for no step.
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream())
                torch.cuda.current_stream().synchronize()
            self._class = resolve_name(CONNECTORS[self._options.kv_connector].implementation)
            self._open()
            self._opened.set_result(None)
            try:
                self._loop()
            finally:
                self._transport.close()
        except Exception as error:
            (self.ended if self._opened.done() else self._opened).set_exception(error)
        else:
            self.ended.set_result(None)

    def _open(self) -> None:
        self._transport: Transport = self._class(self._tensors, self.pools, self._options.backends)
        self.metadata, self.limits = AgentMetadata(self._transport.contact, self.pools), self._transport.limits

    def _loop(self) -> None:
        has_moved = False
        while True:
            self.last_turn_s = time.monotonic()
            pause_s = 0 if has_moved else _BUSY_POLL_S if self._jobs or self._is_read_from else _IDLE_POLL_S
            try:
                if (command := self._commands.get(timeout=pause_s)) is None:
                    return
                command()
            except queue.Empty:
                pass
            has_moved = any([self._transport.progress(), *map(self._advance, list(self._jobs))])
            longest_s = self._options.lease_s
            if any(job.failure and self.last_turn_s - job.failed_s > longest_s for job in self._jobs.values()):
                self._reopen()

    def _advance(self, job_id: str) -> bool:
        """Whether it began a chunk."""
        job = self._jobs[job_id]
        job.in_flight = [each for each in job.in_flight if not self._has_ended(job, *each)]
        try:
            chunk = job.upcoming = job.upcoming or next(job.chunks, None)
            if chunk and self._num_in_flight[chunk.agent.contact] < _CHUNKS_IN_FLIGHT:
                job.in_flight.append((chunk, self._transport.read(self._peer(chunk.agent.contact), chunk)))
                job.upcoming = None
                self._num_in_flight[chunk.agent.contact] += 1
                return True
        except TransferFailed as error:
            self._fail(job, job.upcoming, error)
        if not job.in_flight and not job.upcoming:
            del self._jobs[job_id]
            self._drop_peers()
            self.outcomes.append(Outcome(job_id, job.size_bytes, job.failure))
        return False

    def _has_ended(self, job: _Job, chunk: Chunk, check: Callable[[], bool]) -> bool:
        try:
            if not check():
                return False
            job.size_bytes += chunk.size_bytes
        except TransferFailed as error:
            self._fail(job, chunk, error)
        self._num_in_flight -= Counter([chunk.agent.contact])
        return True

    def _fail(self, job: _Job, chunk: Chunk | None, error: TransferFailed) -> None:
        if chunk:
            self._failed_peers.add(chunk.agent.contact)
        job.fail(str(error))

    def _peer(self, contact: bytes) -> Any:
        self._peers[contact] = self._peers.pop(contact) if contact in self._peers else self._transport.connect(contact)
        return self._peers[contact]

    def _drop_peers(self) -> None:
        for contact in [*self._failed_peers, *list(self._peers)[:-_MAX_IDLE_PEERS]]:
            if contact not in self._num_in_flight:
                self._failed_peers.discard(contact)
                if contact in self._peers:
                    self._transport.disconnect(self._peers.pop(contact))

    def _reopen(self) -> None:
        """Restarts the transport. A read from a frozen peer cannot be cancelled, and would hold its blocks for ever."""
        for job in self._jobs.values():
            job.fail("the transport was restarted, to end a read from a frozen peer")
            job.in_flight = []
        self._peers, self._failed_peers, self._num_in_flight = {}, set(), Counter()
        self._transport.close()
        self._open()
