"""An ingress's link to a deployment's engines. It keeps each request's output, so that any of them can resume it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence

from msgspec.structs import replace

from ..engine.messages import (
    Abort,
    Heartbeat,
    HeartbeatReply,
    Message,
    Origin,
    Output,
    Outputs,
    Request,
    Source,
    Submit,
)
from ..engine.requests.routing import Router
from ..engine.supervision.crashes import OUTPUTS_TO_CLEAR
from ..engine.transfer.orders import Leased
from ..engine.verification.clients import HEARTBEAT_PERIOD_S
from .channel import Address, Inbox, Outbox
from .endpoint import Endpoint, EngineDown
from .folders import SocketFolder
from .pacing import Pacer
from .streams import Replica, Stream, request_id_of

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
# A lease follows the last output within a step, unless its message was lost.
_MOST_BEATS_FOR_LEASE = 10
# Routing and sending so many prompt tokens takes some milliseconds. Then other streams get a turn.
_TOKENS_IN_A_TURN = 2**16
# More than it takes to halve the most requests that an ingress holds.
_MOST_FRUITLESS_RESUMES = 24
_CULPRIT = "this request brought the engine down several times, also when tried alone. See /debug/hangs."


class EngineClient:
    def __init__(self, locate: Locate, block_size: int, node_id: str, host: str) -> None:
        self._locate, self._block_size, self._node_id = locate, block_size, node_id
        self._clock, self._folder = asyncio.get_running_loop().time, SocketFolder()
        self._inbox = Inbox(self._folder.path / "ingress")
        self._address = Address(node_id, self._inbox.local_address, self._inbox.open_to_network(host))
        self._outbox, self._pacer = Outbox(), Pacer()
        self._streams: dict[str, Stream] = {}  # unfinished
        self._replicas: dict[str, Replica] = {}
        self._parted: list[Replica] = []

    async def start(self) -> None:
        self._attach(await self._locate({}, set()))
        asyncio.get_running_loop().add_reader(self._inbox.socket.fileno(), self._read)
        self._read()
        self._tasks = [asyncio.create_task(each()) for each in (self._follow_engines, self._keep_alive, self._beat)]

    @property
    def is_ready(self) -> bool:
        return any(replica.is_ready for replica in self._replicas.values())

    @property
    def has_replica(self) -> bool:
        return any(replica.answers for replica in self._replicas.values())

    @property
    def num_blocks(self) -> int:
        """Of one group, in the replica that has the fewest."""
        return min(replica.endpoint.num_blocks for replica in self._replicas.values())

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
        streams = dict(enumerate(Stream(each, wake, group, each.request_id in held, is_paced) for each in requests))
        try:
            self._streams |= {stream.request.request_id: stream for stream in streams.values()}
            await self._submit_in_turns(list(streams.values()))
            while streams:
                await wake.wait()
                wake.clear()
                self._pacer.forget(wake)
                news = []
                for index, stream in list(streams.items()):
                    if stream.failure:
                        raise EngineDown(stream.failure)
                    if stream.unread and not stream.awaits_lease:
                        news.append((index, output := stream.read()))
                        if output.finish_reason:
                            del streams[index]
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

    def _send(self, home: Replica, group: int, message: Message) -> None:
        """What a full channel refuses, or a broken one loses, shows at the next heartbeat."""
        self._outbox.send(home.endpoint.schedulers[group].seen_from(self._node_id), message)

    def _reply_address(self, home: Replica, group: int) -> str:
        return self._address.seen_from(home.endpoint.schedulers[group].node_id)

    async def _submit_in_turns(self, streams: list[Stream]) -> None:
        num_tokens = 0
        for stream in streams:
            if num_tokens > _TOKENS_IN_A_TURN:
                await asyncio.sleep(0)
                num_tokens = 0
            if not stream.placement and stream.request.request_id in self._streams:
                self._submit(stream)
                num_tokens += len(stream.request.prompt_ids)

    def _submit(self, stream: Stream) -> None:
        request = replace(stream.request, request_id=stream.engine_id, resume_output_ids=stream.received_ids.copy())
        homes, group = [stream.home] if stream.home else list(self._replicas.values()), stream.wanted_group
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
        group = stream.placement.group
        reply_to = self._reply_address(home, group)
        self._send(home, group, Submit(home.endpoint.epoch, request, reply_to, has_heartbeat=True))
        # A lease is used once, so a request that is resumed computes its prompt.
        stream.request, stream.has_source = replace(stream.request, source=None), request.source is not None

    def _withdraw(self, stream: Stream) -> None:
        if stream.home and stream.placement:
            stream.home.router.note_output(stream.placement, is_last=True)
            self._send(stream.home, stream.placement.group, Abort(stream.home.endpoint.epoch, stream.engine_id))
            stream.num_withdrawals += 1

    def _abort(self, stream: Stream, failure: str | None = None) -> None:
        if self._streams.pop(stream.request.request_id, None):
            self._withdraw(stream)
            stream.failure = failure
            stream.wake.set()

    def _read(self) -> None:
        for message in self._inbox.receive():
            if isinstance(message, Outputs):
                for output in message.outputs:
                    if stream := self._sent_in(message.epoch, output.request_id):
                        if output.offset == len(stream.received_ids):
                            self._take(stream, output)
                        else:
                            self._resend(stream)
            elif isinstance(message, HeartbeatReply):
                self._reconcile(message)
            elif isinstance(message, Leased) and (stream := self._sent_in(message.epoch, message.request_id)):
                assert stream.home and stream.placement
                holder = stream.home.endpoint.side_channels[stream.placement.group]
                stream.lease = replace(holder, lease_id=message.lease_id, blocks=message.blocks)
                if stream.awaits_lease:
                    self._finish(stream)

    def _stream_of(self, engine_id: str) -> Stream | None:
        stream = self._streams.get(request_id_of(engine_id))
        return stream if stream and stream.engine_id == engine_id else None

    def _sent_in(self, epoch: int, engine_id: str) -> Stream | None:
        stream = self._stream_of(engine_id)
        return stream if stream and stream.placement and stream.home and stream.home.endpoint.epoch == epoch else None

    def _take(self, stream: Stream, output: Output) -> None:
        if stream.home and stream.placement:
            stream.home.heard_s = self._clock()
            stream.home.router.note_output(stream.placement, is_last=False)
            if not stream.num_outputs:
                output = replace(output, origin=Origin(stream.home.endpoint.replica, stream.placement.group))
        stream.add(output)
        if not output.finish_reason:
            if stream.is_paced and stream.num_outputs > 1:
                self._pacer.set_in_turn(stream.wake)
            else:
                stream.wake.set()
        elif stream.request.wants_lease and output.token_ids and output.finish_reason != "error" and not stream.lease:
            stream.awaits_lease = True
        else:
            self._finish(stream)

    def _finish(self, stream: Stream) -> None:
        stream.awaits_lease = False
        if stream.home and stream.placement:
            stream.home.router.note_output(stream.placement, is_last=True)
        del self._streams[stream.request.request_id]
        stream.wake.set()

    def _reconcile(self, reply: HeartbeatReply) -> None:
        for replica in self._replicas.values():
            if replica.endpoint.epoch == reply.epoch:
                del replica.unanswered[reply.group]
        for engine_id in reply.unknown_ids:
            if not (stream := self._sent_in(reply.epoch, engine_id)):
                continue
            if not stream.awaits_lease:
                self._resend(stream)
            elif stream.num_beats_for_lease >= _MOST_BEATS_FOR_LEASE:
                self._finish(stream)
            else:
                stream.num_beats_for_lease += 1

    def _resend(self, stream: Stream) -> None:
        """A message was lost, or the engine gave this ingress up. The request goes on from the output that is here."""
        self._withdraw(stream)
        self._unplace(stream)
        self._resume(stream)

    def _unplace(self, stream: Stream) -> None:
        stream.num_fruitless = 0 if stream.num_outputs else stream.num_fruitless + bool(stream.placement)
        stream.placement, stream.lease, stream.num_outputs = None, None, 0
        if stream.awaits_lease:
            self._finish(stream)

    def _resume(self, stream: Stream) -> None:
        if stream.home and stream.engine_id in stream.home.endpoint.rulings.culprits:
            self.fail(stream.request.request_id, _CULPRIT)
        elif stream.num_fruitless >= _MOST_FRUITLESS_RESUMES:
            self._abort(stream, f"the engine failed {stream.num_fruitless} times before this request could go on.")
        else:
            self._submit(stream)

    def _leave(self, replica: Replica, is_gone: bool) -> None:
        for stream in [each for each in self._streams.values() if each.home is replica]:
            if is_gone:
                self._withdraw(stream)
                stream.home = None
            self._unplace(stream)
        replica.unanswered.clear()

    def _hang_up(self, replica: Replica) -> None:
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
            replica = self._replicas.setdefault(endpoint.replica, Replica(endpoint, router))
            if endpoint.epoch != replica.endpoint.epoch:
                self._leave(replica, is_gone=False)
                replica.router = router
                self._hang_up(replica)
            replica.endpoint, replica.answers = endpoint, True
        # With nowhere else to go, a silent replica's requests stay: it may only be out of Serve's reach.
        for name, replica in list(self._replicas.items()):
            if self.is_ready and not replica.answers and self._clock() - replica.heard_s > _LEAVING_SILENCE_S:
                self._leave(self._replicas.pop(name), is_gone=True)
                self._parted.append(replica)
        for stream in list(self._streams.values()):
            # A relay may want to go on without this side.
            if not endpoints and stream.request.wants_lease:
                stream.wake.set()
            if not stream.placement:
                self._resume(stream)

    def _awaits_trial(self, replica: Replica) -> bool:
        on_trial = filter(None, map(self._stream_of, replica.endpoint.rulings.on_trial))
        return any(stream.num_outputs < OUTPUTS_TO_CLEAR for stream in on_trial)

    async def _follow_engines(self) -> None:
        last_seen_s = self._clock()
        while True:
            versions = {name: replica.endpoint.version for name, replica in self._replicas.items()}
            trials = {name for name, replica in self._replicas.items() if self._awaits_trial(replica)}
            try:
                self._attach(await self._locate(versions, trials))
                last_seen_s = self._clock()
            except Exception as error:  # whatever the cause, the engines are out of reach
                if self.is_ready and self._streams:
                    logger.warning("No engine answers (%s); new requests get a 503.", type(error).__name__)
                self._attach([])
                last_seen_s = max([last_seen_s, *(replica.heard_s for replica in self._replicas.values())])
                if self._clock() - last_seen_s > _RESUME_TIMEOUT_S:
                    self.abort_all(f"the engine failed, and was not back within {_RESUME_TIMEOUT_S:g} s.")
                await asyncio.sleep(_RETRY_PERIOD_S)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_S)
            for stream in self._streams.values():
                if stream.is_quiet:
                    stream.wake.set()
                stream.is_quiet = True

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_PERIOD_S)
            placed: defaultdict[tuple[Replica, int], list[Stream]] = defaultdict(list)
            for stream in self._streams.values():
                if stream.home and stream.placement:
                    placed[stream.home, stream.placement.group].append(stream)
            for (home, group), streams in placed.items():
                ids = [stream.engine_id for stream in streams]
                self._send(home, group, Heartbeat(home.endpoint.epoch, ids, self._reply_address(home, group)))
                home.unanswered[group] += home.is_ready
                if home.unanswered[group] * HEARTBEAT_PERIOD_S > _RESUME_TIMEOUT_S:
                    del home.unanswered[group]
                    for stream in streams:
                        self._abort(stream, f"the engine is up, but nothing came from it in {_RESUME_TIMEOUT_S:g} s.")

    def close(self) -> None:
        self._folder.remove()
