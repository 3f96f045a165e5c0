"""An ingress's link to the engine. It keeps each request's output, so that a rebuilt engine can resume it."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..engine.messages import Abort, Message, Output, Outputs, Request, Submit, merge_outputs
from ..engine.requests.routing import Placement, Router
from .channel import Address, Inbox, Outbox
from .endpoint import Endpoint, EngineDown

logger = logging.getLogger(__name__)

_RETRY_PERIOD_S = 1.0
_LOCATE_TIMEOUT_S = 10.0
# For a new replica. One that is rebuilding still answers, and has bounds of its own.
_RESUME_TIMEOUT_S = 600.0
_KEEP_ALIVE_S = 2.5
# With so many outputs since it was resumed, a request is past the steps that were in flight at a crash.
_OUTPUTS_TO_ACQUIT = 4
# More than it takes to halve the most requests that an ingress holds.
_MOST_FRUITLESS_RESUMES = 24
_CULPRIT = "this request brought the engine down several times, also when tried alone. See /debug/hangs."


@dataclass
class _Stream:
    request: Request
    wake: asyncio.Event
    wanted_group: int | None
    placement: Placement | None = None  # once it is sent to the present epoch
    received_ids: list[int] = field(default_factory=list)
    unread: Output | None = None
    num_outputs: int = 0  # in the present epoch
    num_fruitless: int = 0
    is_quiet: bool = False
    failure: str | None = None


class EngineClient:
    """`locate` is `EngineGroup.endpoint`, and raises while there is no group."""

    def __init__(
        self, locate: Callable[[int, bool], Awaitable[Endpoint]], block_size: int, node_id: str, host: str
    ) -> None:
        self.is_ready = False
        self._locate, self._block_size, self._node_id = locate, block_size, node_id
        self._folder = Path(tempfile.mkdtemp(prefix="outrider-"))
        self._inbox = Inbox(self._folder / "ingress")
        self._address = Address(node_id, self._inbox.local_address, self._inbox.open_to_network(host))
        self._outbox = Outbox()
        self._streams: dict[str, _Stream] = {}  # unfinished
        self._endpoint = Endpoint(version=-1)

    async def start(self) -> None:
        self._attach(await self._locate(-1, False))
        asyncio.get_running_loop().add_reader(self._inbox.socket.fileno(), self._read)
        self._read()
        self._tasks = [asyncio.create_task(self._follow_engine()), asyncio.create_task(self._keep_alive())]

    def require_engine(self) -> None:
        if not self.is_ready:
            raise EngineDown("the engine is down and is being rebuilt. Try again shortly.")

    async def generate(
        self, requests: Sequence[Request], group: int | None = None
    ) -> AsyncGenerator[list[tuple[int, Output]], None]:
        """Yields (index, output) pairs. What piles up for a request while the caller is away comes as one output.

        An empty list is a sign of life during a pause. Closing the generator aborts the requests that are unfinished.
        """
        wake = asyncio.Event()
        streams = {index: _Stream(request, wake, group) for index, request in enumerate(requests)}
        try:
            for stream in streams.values():
                self._streams[stream.request.request_id] = stream
                self._submit(stream)
            while streams:
                await wake.wait()
                wake.clear()
                news = []
                for index, stream in list(streams.items()):
                    if stream.failure:
                        raise EngineDown(stream.failure)
                    if stream.unread:
                        news.append((index, stream.unread))
                        if stream.unread.finish_reason:
                            del streams[index]
                        stream.unread = None
                yield news
        finally:
            for stream in streams.values():
                self._abort(stream)

    def _send(self, placement: Placement, message: Message) -> None:
        self._outbox.send(self._endpoint.schedulers[placement.group].seen_from(self._node_id), message)

    def _submit(self, stream: _Stream) -> None:
        if not self._endpoint.rulings.lets_run(stream.request.request_id):
            return
        request = replace(stream.request, resume_output_ids=stream.received_ids)
        stream.placement = self._router.place(request, stream.wanted_group)
        reply_to = self._address.seen_from(self._endpoint.schedulers[stream.placement.group].node_id)
        self._send(stream.placement, Submit(self._endpoint.epoch, request, reply_to))

    def _abort(self, stream: _Stream, failure: str | None = None) -> None:
        if self._streams.pop(stream.request.request_id, None):
            if stream.placement:
                self._router.note_output(stream.placement, is_last=True)
                self._send(stream.placement, Abort(self._endpoint.epoch, stream.request.request_id))
            stream.failure = failure
            stream.wake.set()

    def _read(self) -> None:
        for message in self._inbox.receive():
            if isinstance(message, Outputs) and message.epoch == self._endpoint.epoch:
                for output in message.outputs:
                    self._take(output)

    def _take(self, output: Output) -> None:
        if (stream := self._streams.get(output.request_id)) is None:
            return
        stream.received_ids += output.token_ids
        stream.num_outputs += 1
        stream.is_quiet = False
        if stream.placement:
            self._router.note_output(stream.placement, is_last=output.finish_reason is not None)
        stream.unread = merge_outputs([stream.unread, output]) if stream.unread else output
        stream.wake.set()
        if output.finish_reason:
            del self._streams[output.request_id]

    def _attach(self, endpoint: Endpoint) -> None:
        self.is_ready = endpoint.is_ready
        is_new_epoch = endpoint.epoch != self._endpoint.epoch
        has_changed = is_new_epoch or endpoint.version != self._endpoint.version
        self._endpoint = endpoint
        if is_new_epoch:
            self._outbox.close()
            self._router = Router(len(endpoint.schedulers), self._block_size, endpoint.num_blocks)
            for stream in self._streams.values():
                stream.num_fruitless = 0 if stream.num_outputs else stream.num_fruitless + bool(stream.placement)
                stream.placement, stream.num_outputs = None, 0
        for request_id, stream in list(self._streams.items()) if has_changed else ():
            if stream.placement:
                continue
            if request_id in endpoint.rulings.culprits:
                self._take(Output(request_id, [], "", "error", _CULPRIT))
            elif stream.num_fruitless >= _MOST_FRUITLESS_RESUMES:
                self._abort(stream, f"the engine failed {stream.num_fruitless} times before this request could go on.")
            else:
                self._submit(stream)

    def _awaits_trial(self) -> bool:
        on_trial = filter(None, map(self._streams.get, self._endpoint.rulings.on_trial))
        return any(stream.num_outputs < _OUTPUTS_TO_ACQUIT for stream in on_trial)

    async def _follow_engine(self) -> None:
        last_seen_s = time.monotonic()
        while True:
            try:
                locating = self._locate(self._endpoint.version, self._awaits_trial())
                self._attach(await asyncio.wait_for(locating, _LOCATE_TIMEOUT_S))
                last_seen_s = time.monotonic()
            except Exception as error:  # whatever the cause, the engine is out of reach
                if self.is_ready:
                    logger.error(
                        "The engine is down (%s); open requests wait for its replacement.", type(error).__name__
                    )
                self.is_ready = False
                if time.monotonic() - last_seen_s > _RESUME_TIMEOUT_S:
                    for stream in list(self._streams.values()):
                        self._abort(stream, f"the engine failed, and was not back within {_RESUME_TIMEOUT_S:g} s.")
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
