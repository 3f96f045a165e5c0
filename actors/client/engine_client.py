"""An ingress's client for the engines of a deployment. It keeps each request's output, so any engine can resume it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from itertools import count

from msgspec.structs import replace

from ...engine.messages import Abort, Heartbeat, HeartbeatReply, Message, Outputs, Submit
from ...engine.requests.routing import Prefix, Router
from ...engine.requests.types import KVSource, Origin, Output, Request
from ...engine.supervision.crashes import OUTPUTS_TO_CLEAR
from ...engine.transfer.messages import Leased
from ...engine.verification.clients import HEARTBEAT_PERIOD_S
from ..channel import Address, Inbox, Outbox
from ..folders import SocketFolder
from .endpoint import Endpoint, EngineDown
from .pacing import Pacer
from .streams import LockstepGroup, Stream, request_id_of

logger = logging.getLogger(__name__)

# Takes the known endpoint versions, and the endpoints whose suspects are still under test. Returns those that answer.
Locate = Callable[[dict[str, int], set[str]], Awaitable[list[Endpoint]]]
OutputBatch = list[tuple[int, Output]]

_RETRY_PERIOD_S = 1.0
# How long to wait for a new replica. One that is rebuilding still answers, and has its own deadlines.
_RESUME_TIMEOUT_S = 600.0
_KEEP_ALIVE_S = 2.5
# A replica that Serve no longer lists may be draining. It keeps its requests while it sends outputs this often.
_LEAVING_SILENCE_S = 2.0
# A lease follows the last output within a step, unless its message was lost.
_MAX_LEASE_HEARTBEATS = 10
# Routing and sending this many prompt tokens takes a few milliseconds. Then other streams get a turn.
_TOKENS_IN_A_TURN = 2**16
# More than enough to bisect the most requests that an ingress holds.
_MAX_FAILED_RESUMES = 24
_CULPRIT = "this request brought the engine down several times, also when tried alone. See /debug/hangs."


class EngineClient:
    def __init__(
        self, locate: Locate, block_size: int, node_id: str, host: str, max_events_per_s: float | None = None
    ) -> None:
        self._locate, self._block_size, self._node_id = locate, block_size, node_id
        self._clock, self._folder = asyncio.get_running_loop().time, SocketFolder()
        self._inbox = Inbox(self._folder.path / "ingress")
        self._address = Address(node_id, self._inbox.local_address, self._inbox.open_to_network(host))
        self._outbox, self._pacer = Outbox(), Pacer(max_events_per_s)
        self._streams: dict[str, Stream] = {}  # unfinished
        self._groups: dict[str, LockstepGroup] = {}
        self._departed: list[LockstepGroup] = []
        self._turns = count(1)

    async def start(self) -> None:
        self._attach(await self._locate({}, set()))
        asyncio.get_running_loop().add_reader(self._inbox.socket.fileno(), self._read)
        self._read()
        self._tasks = [
            asyncio.create_task(each()) for each in (self._follow_engines, self._keep_alive, self._send_heartbeats)
        ]

    @property
    def is_ready(self) -> bool:
        return any(group.is_ready for group in self._groups.values())

    @property
    def has_replica(self) -> bool:
        return any(group.answers for group in self._groups.values())

    @property
    def num_blocks(self) -> int:
        """KV blocks of one DP group, in the replica that has the fewest."""
        return min(group.endpoint.num_blocks for group in self._groups.values())

    @property
    def dp_size(self) -> int:
        return max(group.endpoint.dp_ranks.stop for group in self._groups.values())

    def require_engine(self) -> None:
        if not (self.is_ready or any(each.answers and each.endpoint.is_resizing for each in self._groups.values())):
            raise EngineDown("the engine is down and is being rebuilt. Try again shortly.")

    async def generate(
        self,
        requests: Sequence[Request],
        dp_rank: int | None = None,
        held: Collection[str] = (),
        is_paced: bool = False,
    ) -> AsyncGenerator[OutputBatch, None]:
        """Yields lists of (index, output). Outputs that pile up while the caller is busy are merged.

        An empty list is a keep-alive. Closing the generator aborts the unfinished requests. Requests in `held` wait for
        `proceed`. With `is_paced`, all outputs but the first and the last wait for a turn.
        """
        wake = asyncio.Event()
        streams = dict(enumerate(Stream(each, wake, dp_rank, each.request_id in held, is_paced) for each in requests))
        try:
            self._streams |= {stream.request.request_id: stream for stream in streams.values()}
            await self._submit_in_turns(list(streams.values()))
            while streams:
                await wake.wait()
                wake.clear()
                self._pacer.forget(wake)
                outputs = []
                for index, stream in list(streams.items()):
                    if stream.failure:
                        raise EngineDown(stream.failure)
                    if stream.unread and not stream.awaits_lease:
                        outputs.append((index, output := stream.read()))
                        if output.finish_reason:
                            del streams[index]
                yield outputs
        finally:
            self._pacer.forget(wake)
            for stream in streams.values():
                self._abort(stream)

    def proceed(self, request_id: str, source: KVSource | None = None) -> None:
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

    def _send(self, chosen: LockstepGroup, dp_rank: int, message: Message) -> None:
        """A message that a full or broken channel drops is noticed at the next heartbeat."""
        self._outbox.send(chosen.endpoint.scheduler(dp_rank).seen_from(self._node_id), message)

    def _reply_address(self, chosen: LockstepGroup, dp_rank: int) -> str:
        return self._address.seen_from(chosen.endpoint.scheduler(dp_rank).node_id)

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
        candidates, dp_rank = (
            [stream.group] if stream.group else list(self._groups.values()),
            stream.wanted_dp_rank,
        )
        if dp_rank and all(dp_rank >= each.endpoint.dp_ranks.stop for each in candidates):
            dp_rank = None  # the engine has shrunk
        leader = self._streams.get(request.follows)
        if leader and leader.has_source and leader.group and leader.placement and not stream.group:
            candidates, dp_rank = [leader.group], leader.placement.dp_rank
        # If no replica is listed, a draining one takes the requests that were accepted before it began to drain.
        candidates = [each for each in candidates if (each.is_ready if self.has_replica else each.endpoint.is_ready)]
        candidates = [each for each in candidates if each.endpoint.bisection.lets_run(request.request_id)]
        candidates = [each for each in candidates if dp_rank is None or dp_rank in each.endpoint.dp_ranks]
        if stream.is_held or not candidates:
            return
        self._place(stream, request, candidates, dp_rank)
        # A lease is used once, so a resumed request recomputes its prompt.
        stream.request, stream.has_source = replace(stream.request, source=None), request.source is not None

    def _place(self, stream: Stream, request: Request, candidates: list[LockstepGroup], dp_rank: int | None) -> None:
        def send(rank: int) -> None:
            submit = Submit(chosen.endpoint.epoch, request, self._reply_address(chosen, rank), has_heartbeat=True)
            self._send(chosen, rank, submit)

        chosen, *others = candidates
        ranks = chosen.endpoint.dp_ranks if dp_rank is None else [dp_rank]
        # With nothing to choose, the engine starts while the prompt is hashed for later choices.
        if not (has_choice := bool(others or ranks[1:])):
            send(ranks[0])
        prefix = Prefix.of(request, self._block_size)
        if others:
            chosen = min(
                candidates, key=lambda each: (each.endpoint.is_draining, each.router.cost(prefix), each.last_turn)
            )
        stream.group, chosen.last_turn = chosen, next(self._turns)
        stream.placement = chosen.router.place(prefix, dp_rank)
        if has_choice:
            send(stream.placement.dp_rank)

    def _cancel_in_engine(self, stream: Stream) -> None:
        if stream.group and stream.placement:
            stream.group.router.note_output(stream.placement, is_last=True)
            self._send(
                stream.group,
                stream.placement.dp_rank,
                Abort(stream.group.endpoint.epoch, stream.engine_id),
            )
            stream.num_cancels += 1

    def _abort(self, stream: Stream, failure: str | None = None) -> None:
        if self._streams.pop(stream.request.request_id, None):
            self._cancel_in_engine(stream)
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
                assert stream.group and stream.placement
                holder = stream.group.endpoint.side_channel(stream.placement.dp_rank)
                stream.lease = replace(holder, lease_id=message.lease_id, blocks=message.blocks)
                if stream.awaits_lease:
                    self._finish(stream)

    def _stream_of(self, engine_id: str) -> Stream | None:
        if (stream := self._streams.get(engine_id)) and not stream.num_cancels:
            return stream
        stream = self._streams.get(request_id_of(engine_id))
        return stream if stream and stream.engine_id == engine_id else None

    def _sent_in(self, epoch: int, engine_id: str) -> Stream | None:
        stream = self._stream_of(engine_id)
        return stream if stream and stream.placement and stream.group and stream.group.endpoint.epoch == epoch else None

    def _take(self, stream: Stream, output: Output) -> None:
        if stream.group and stream.placement:
            stream.group.heard_s = self._clock()
            if not stream.num_outputs:
                stream.group.router.note_output(stream.placement, is_last=False)
                output = replace(output, origin=Origin(stream.group.endpoint.replica, stream.placement.dp_rank))
        awaits_turn = stream.unread is not None
        stream.add(output)
        if not output.finish_reason:
            if not stream.is_paced or stream.num_outputs == 1:
                stream.wake.set()
            elif not awaits_turn:
                self._pacer.set_in_turn(stream.wake)
        elif stream.request.wants_lease and output.token_ids and output.finish_reason != "error" and not stream.lease:
            stream.awaits_lease = True
        else:
            self._finish(stream)

    def _finish(self, stream: Stream) -> None:
        stream.awaits_lease = False
        if stream.group and stream.placement:
            stream.group.router.note_output(stream.placement, is_last=True)
        del self._streams[stream.request.request_id]
        stream.wake.set()

    def _reconcile(self, reply: HeartbeatReply) -> None:
        for group in self._groups.values():
            if group.endpoint.epoch == reply.epoch:
                del group.unanswered[reply.dp_rank]
        for engine_id in reply.unknown_ids:
            if not (stream := self._sent_in(reply.epoch, engine_id)):
                continue
            if not stream.awaits_lease:
                self._resend(stream)
            elif stream.num_lease_heartbeats >= _MAX_LEASE_HEARTBEATS:
                self._finish(stream)
            else:
                stream.num_lease_heartbeats += 1

    def _resend(self, stream: Stream) -> None:
        """A message was lost, or the engine timed this ingress out. The request resumes from the output received."""
        self._cancel_in_engine(stream)
        self._unplace(stream)
        self._resume(stream)

    def _unplace(self, stream: Stream) -> None:
        stream.num_failed_resumes = 0 if stream.num_outputs else stream.num_failed_resumes + bool(stream.placement)
        stream.placement, stream.lease, stream.num_outputs = None, None, 0
        if stream.awaits_lease:
            self._finish(stream)

    def _resume(self, stream: Stream) -> None:
        if stream.group and stream.engine_id in stream.group.endpoint.bisection.culprits:
            self.fail(stream.request.request_id, _CULPRIT)
        elif stream.num_failed_resumes >= _MAX_FAILED_RESUMES:
            self._abort(stream, f"the engine failed {stream.num_failed_resumes} times before this request could go on.")
        else:
            self._submit(stream)

    def _leave(self, group: LockstepGroup, is_gone: bool) -> None:
        for stream in [each for each in self._streams.values() if each.group is group]:
            if is_gone:
                self._cancel_in_engine(stream)
                stream.group = None
            self._unplace(stream)
        group.unanswered.clear()

    def _disconnect(self, group: LockstepGroup) -> None:
        for scheduler in group.endpoint.schedulers:
            self._outbox.forget(scheduler.seen_from(self._node_id))

    def _attach(self, endpoints: list[Endpoint]) -> None:
        # Disconnect one poll after a replica left, so that the aborts for it have gone out.
        while self._departed:
            self._disconnect(self._departed.pop())
        for group in self._groups.values():
            group.answers = False
        for endpoint in endpoints:
            router = Router(endpoint.dp_ranks, self._block_size, endpoint.num_blocks)
            group = self._groups.setdefault(endpoint.name, LockstepGroup(endpoint, router))
            if endpoint.epoch != group.endpoint.epoch:
                self._leave(group, is_gone=False)
                group.router = router
                self._disconnect(group)
            group.endpoint, group.answers = endpoint, True
        # With no other group ready, a silent one keeps its requests: only Serve may have lost touch with it.
        for name, group in list(self._groups.items()):
            if self.is_ready and not group.answers and self._clock() - group.heard_s > _LEAVING_SILENCE_S:
                self._leave(self._groups.pop(name), is_gone=True)
                self._departed.append(group)
            elif self.is_ready and group.endpoint.is_draining and not group.endpoint.is_ready:
                # No request is a suspect, and a new host can take minutes.
                self._leave(group, is_gone=True)
        for stream in list(self._streams.values()):
            # Wakes a `PrefillDecodeProxy`, which may go on without the prefill engine.
            if not endpoints and stream.request.wants_lease:
                stream.wake.set()
            if not stream.placement:
                self._resume(stream)

    def _awaits_bisection(self, group: LockstepGroup) -> bool:
        under_test = filter(None, map(self._stream_of, group.endpoint.bisection.under_test))
        return any(stream.num_outputs < OUTPUTS_TO_CLEAR for stream in under_test)

    async def _follow_engines(self) -> None:
        last_seen_s = self._clock()
        while True:
            versions = {name: group.endpoint.version for name, group in self._groups.items()}
            trials = {name for name, group in self._groups.items() if self._awaits_bisection(group)}
            try:
                self._attach(await self._locate(versions, trials))
                last_seen_s = self._clock()
            except Exception as error:  # whatever the cause, the engines are out of reach
                if self.is_ready and self._streams:
                    logger.warning("No engine answers (%s); new requests get a 503.", type(error).__name__)
                self._attach([])
                last_seen_s = max([last_seen_s, *(group.heard_s for group in self._groups.values())])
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

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_PERIOD_S)
            placed: defaultdict[tuple[LockstepGroup, int], list[Stream]] = defaultdict(list)
            for stream in self._streams.values():
                if stream.group and stream.placement:
                    placed[stream.group, stream.placement.dp_rank].append(stream)
            for (chosen, dp_rank), streams in placed.items():
                ids = [stream.engine_id for stream in streams]
                self._send(
                    chosen,
                    dp_rank,
                    Heartbeat(chosen.endpoint.epoch, ids, self._reply_address(chosen, dp_rank)),
                )
                chosen.unanswered[dp_rank] += chosen.is_ready
                if chosen.unanswered[dp_rank] * HEARTBEAT_PERIOD_S > _RESUME_TIMEOUT_S:
                    del chosen.unanswered[dp_rank]
                    for stream in streams:
                        self._abort(stream, f"the engine is up, but nothing came from it in {_RESUME_TIMEOUT_S:g} s.")

    def close(self) -> None:
        self._folder.remove()
