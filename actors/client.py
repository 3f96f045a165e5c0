"""An ingress's link to a deployment's engines. It keeps each request's output, so that any of them can resume it."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..engine.messages import Abort, Message, Origin, Output, Outputs, Request, Source, Submit, merge_outputs
from ..engine.requests.routing import Placement, Router
from ..engine.transfer.orders import Leased
from .channel import Address, Inbox, Outbox
from .endpoint import Endpoint, EngineDown
from .pacing import Pacer

logger = logging.getLogger(__name__)

# Takes the versions that are known, and the replicas whose trial is awaited. Returns the replicas that answer.
Locate = Callable[[dict[str, int], set[str]], Awaitable[list[Endpoint]]]
News = list[tuple[int, Output]]

_RETRY_PERIOD_S = 1.0
# For a new replica. One that is rebuilding still answers, and has bounds of its own.
_RESUME_TIMEOUT_S = 600.0
_KEEP_ALIVE_S = 2.5
# A replica that Serve no longer lists may be draining. Its requests stay for as long as it sends outputs this often.
_LEAVING_SILENCE_S = 2.0
# With so many outputs since it was resumed, a request is past the steps that were in flight at a crash.
_OUTPUTS_TO_ACQUIT = 4
# More than it takes to halve the most requests that an ingress holds.
_MOST_FRUITLESS_RESUMES = 24
_CULPRIT = "this request brought the engine down several times, also when tried alone. See /debug/hangs."


@dataclass
class _Replica:
    endpoint: Endpoint
    router: Router
    answers: bool = True
    heard_s: float = 0.0

    @property
    def is_ready(self) -> bool:
        return self.answers and self.endpoint.is_ready


@dataclass
class _Stream:
    request: Request
    wake: asyncio.Event
    wanted_group: int | None
    is_held: bool
    is_paced: bool
    home: _Replica | None = None  # it stays through a rebuild, so that one replica's trials can find a culprit
    placement: Placement | None = None  # once it is sent to its home's present epoch
    received_ids: list[int] = field(default_factory=list)
    unread: Output | None = None
    has_source: bool = False  # as it was last sent
    lease: Source | None = None
    awaits_lease: bool = False  # and has all its tokens
    num_outputs: int = 0  # in the present epoch
    num_fruitless: int = 0
    is_quiet: bool = False
    failure: str | None = None


class EngineClient:
    def __init__(self, locate: Locate, block_size: int, node_id: str, host: str) -> None:
        self._locate, self._block_size, self._node_id = locate, block_size, node_id
        self._folder = Path(tempfile.mkdtemp(prefix="outrider-"))
        self._inbox = Inbox(self._folder / "ingress")
        self._address = Address(node_id, self._inbox.local_address, self._inbox.open_to_network(host))
        self._outbox, self._pacer = Outbox(), Pacer()
        self._streams: dict[str, _Stream] = {}  # unfinished
        self._replicas: dict[str, _Replica] = {}
        self._parted: list[_Replica] = []

    async def start(self) -> None:
        self._attach(await self._locate({}, set()))
        asyncio.get_running_loop().add_reader(self._inbox.socket.fileno(), self._read)
        self._read()
        self._tasks = [asyncio.create_task(self._follow_engines()), asyncio.create_task(self._keep_alive())]

    @property
    def is_ready(self) -> bool:
        return any(replica.is_ready for replica in self._replicas.values())

    @property
    def has_replica(self) -> bool:
        return any(replica.answers for replica in self._replicas.values())

    def require_engine(self) -> None:
        if not self.is_ready:
            raise EngineDown("the engine is down and is being rebuilt. Try again shortly.")

    async def generate(
        self, requests: Sequence[Request], group: int | None = None, held: Collection[str] = (), is_paced: bool = False
    ) -> AsyncGenerator[News, None]:
        """Yields (index, output) pairs. What piles up for a request while the caller is away comes as one output.

        An empty list is a sign of life during a pause. Closing the generator aborts the requests that are unfinished.
        Those in `held` wait for `proceed`. With `is_paced`, outputs between the first and the last wait their turn.
        """
        wake = asyncio.Event()
        streams = dict(enumerate(_Stream(each, wake, group, each.request_id in held, is_paced) for each in requests))
        try:
            for stream in streams.values():
                self._streams[stream.request.request_id] = stream
                self._submit(stream)
            while streams:
                await wake.wait()
                wake.clear()
                self._pacer.forget(wake)
                news = []
                for index, stream in list(streams.items()):
                    if stream.failure:
                        raise EngineDown(stream.failure)
                    if stream.unread and not stream.awaits_lease:
                        news.append((index, stream.unread))
                        if stream.unread.finish_reason:
                            del streams[index]
                        stream.unread = None
                yield news
        finally:
            self._pacer.forget(wake)
            for stream in streams.values():
                self._abort(stream)

    def proceed(self, request_id: str, source: Source | None = None) -> None:
        if (stream := self._streams.get(request_id)) and stream.is_held:
            stream.request, stream.is_held = replace(stream.request, source=source), False
            self._submit(stream)

    def fail(self, request_id: str, reason: str) -> None:
        """Ends a request that is in no engine."""
        if stream := self._streams.get(request_id):
            self._take(stream, Output(request_id, [], "", "error", reason))

    def abort_all(self, reason: str) -> None:
        for stream in list(self._streams.values()):
            self._abort(stream, reason)

    def _send(self, home: _Replica, placement: Placement, message: Message) -> None:
        self._outbox.send(home.endpoint.schedulers[placement.group].seen_from(self._node_id), message)

    def _submit(self, stream: _Stream) -> None:
        request, group = replace(stream.request, resume_output_ids=stream.received_ids), stream.wanted_group
        homes = [stream.home] if stream.home else list(self._replicas.values())
        leader = self._streams.get(request.follows)
        if leader and leader.has_source and leader.home and leader.placement and not stream.home:
            homes, group = [leader.home], leader.placement.group
        # With no other, one that is draining takes the requests that were accepted before it began to.
        homes = [each for each in homes if (each.is_ready if self.has_replica else each.endpoint.is_ready)]
        homes = [each for each in homes if each.endpoint.rulings.lets_run(request.request_id)]
        if stream.is_held or not homes:
            return
        home = stream.home = min(homes, key=lambda each: each.router.cost(request)) if homes[1:] else homes[0]
        stream.placement = home.router.place(request, group)
        reply_to = self._address.seen_from(home.endpoint.schedulers[stream.placement.group].node_id)
        self._send(home, stream.placement, Submit(home.endpoint.epoch, request, reply_to))
        # A lease is used once, so a request that is resumed computes its prompt.
        stream.request, stream.has_source = replace(stream.request, source=None), request.source is not None

    def _withdraw(self, stream: _Stream) -> None:
        if stream.home and stream.placement:
            stream.home.router.note_output(stream.placement, is_last=True)
            self._send(stream.home, stream.placement, Abort(stream.home.endpoint.epoch, stream.request.request_id))

    def _abort(self, stream: _Stream, failure: str | None = None) -> None:
        if self._streams.pop(stream.request.request_id, None):
            self._withdraw(stream)
            stream.failure = failure
            stream.wake.set()

    def _read(self) -> None:
        for message in self._inbox.receive():
            if isinstance(message, Outputs):
                for output in message.outputs:
                    if stream := self._sent_in(message.epoch, output.request_id):
                        self._take(stream, output)
            elif isinstance(message, Leased) and (stream := self._sent_in(message.epoch, message.request_id)):
                assert stream.home and stream.placement
                holder = stream.home.endpoint.side_channels[stream.placement.group]
                stream.lease = replace(holder, lease_id=message.lease_id, blocks=message.blocks)
                if stream.awaits_lease:
                    self._finish(stream)

    def _sent_in(self, epoch: int, request_id: str) -> _Stream | None:
        stream = self._streams.get(request_id)
        return stream if stream and stream.placement and stream.home and stream.home.endpoint.epoch == epoch else None

    def _take(self, stream: _Stream, output: Output) -> None:
        stream.received_ids += output.token_ids
        stream.num_outputs += 1
        stream.is_quiet = False
        if stream.home and stream.placement:
            stream.home.heard_s = time.monotonic()
            stream.home.router.note_output(stream.placement, is_last=False)
            if stream.num_outputs == 1:
                output = replace(output, origin=Origin(stream.home.endpoint.replica, stream.placement.group))
        stream.unread = merge_outputs([stream.unread, output]) if stream.unread else output
        if not output.finish_reason:
            if stream.is_paced and stream.num_outputs > 1:
                self._pacer.set_in_turn(stream.wake)
            else:
                stream.wake.set()
        elif stream.request.wants_lease and output.token_ids and output.finish_reason != "error" and not stream.lease:
            stream.awaits_lease = True
        else:
            self._finish(stream)

    def _finish(self, stream: _Stream) -> None:
        assert stream.unread is not None
        stream.unread, stream.awaits_lease = replace(stream.unread, source=stream.lease), False
        if stream.home and stream.placement:
            stream.home.router.note_output(stream.placement, is_last=True)
        del self._streams[stream.request.request_id]
        stream.wake.set()

    def _unplace(self, replica: _Replica, is_gone: bool) -> None:
        for stream in [each for each in self._streams.values() if each.home is replica]:
            if is_gone:
                self._withdraw(stream)
                stream.home = None
            stream.num_fruitless = 0 if stream.num_outputs else stream.num_fruitless + bool(stream.placement)
            stream.placement, stream.lease, stream.num_outputs = None, None, 0
            if stream.awaits_lease:
                self._finish(stream)

    def _hang_up(self, replica: _Replica) -> None:
        for scheduler in replica.endpoint.schedulers:
            self._outbox.forget(scheduler.seen_from(self._node_id))

    def _attach(self, endpoints: list[Endpoint]) -> None:
        # A poll later than they left, so that the aborts for them have gone out.
        while self._parted:
            self._hang_up(self._parted.pop())
        for replica in self._replicas.values():
            replica.answers = False
        for endpoint in endpoints:
            router = Router(len(endpoint.schedulers), self._block_size, endpoint.num_blocks)
            replica = self._replicas.setdefault(endpoint.replica, _Replica(endpoint, router))
            if endpoint.epoch != replica.endpoint.epoch:
                self._unplace(replica, is_gone=False)
                replica.router = router
                self._hang_up(replica)
            replica.endpoint, replica.answers = endpoint, True
        # With nowhere else to go, a silent replica's requests stay: it may only be out of Serve's reach.
        for name, replica in list(self._replicas.items()):
            if self.is_ready and not replica.answers and time.monotonic() - replica.heard_s > _LEAVING_SILENCE_S:
                self._unplace(self._replicas.pop(name), is_gone=True)
                self._parted.append(replica)
        for request_id, stream in list(self._streams.items()):
            # A relay may want to go on without this side.
            if not endpoints and stream.request.wants_lease:
                stream.wake.set()
            if stream.placement:
                continue
            if stream.home and request_id in stream.home.endpoint.rulings.culprits:
                self.fail(request_id, _CULPRIT)
            elif stream.num_fruitless >= _MOST_FRUITLESS_RESUMES:
                self._abort(stream, f"the engine failed {stream.num_fruitless} times before this request could go on.")
            else:
                self._submit(stream)

    def _awaits_trial(self, replica: _Replica) -> bool:
        on_trial = filter(None, map(self._streams.get, replica.endpoint.rulings.on_trial))
        return any(stream.num_outputs < _OUTPUTS_TO_ACQUIT for stream in on_trial)

    async def _follow_engines(self) -> None:
        last_seen_s = time.monotonic()
        while True:
            versions = {name: replica.endpoint.version for name, replica in self._replicas.items()}
            trials = {name for name, replica in self._replicas.items() if self._awaits_trial(replica)}
            try:
                self._attach(await self._locate(versions, trials))
                last_seen_s = time.monotonic()
            except Exception as error:  # whatever the cause, the engines are out of reach
                if self.is_ready and self._streams:
                    logger.warning("No engine answers (%s); new requests get a 503.", type(error).__name__)
                self._attach([])
                last_seen_s = max([last_seen_s, *(replica.heard_s for replica in self._replicas.values())])
                if time.monotonic() - last_seen_s > _RESUME_TIMEOUT_S:
                    self.abort_all(f"the engine failed, and was not back within {_RESUME_TIMEOUT_S:g} s.")
                await asyncio.sleep(_RETRY_PERIOD_S)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_S)
            for stream in self._streams.values():
                if stream.is_quiet:
                    stream.wake.set()
                stream.is_quiet = True

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
