"""An ingress's link to the engine. It keeps each request's output, so that a replacement engine can resume it."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..engine.messages import Abort, Output, Outputs, Request, Submit, merge_outputs
from .channel import Inbox, Outbox
from .group import Endpoint, EngineDown

logger = logging.getLogger(__name__)

_LOCATE_PERIOD_S = 1.0
_LOCATE_TIMEOUT_S = 10.0
_RESUME_TIMEOUT_S = 120.0


@dataclass
class _Stream:
    request: Request
    wake: asyncio.Event
    received_ids: list[int] = field(default_factory=list)
    unread: Output | None = None
    was_resumed: bool = False
    failure: str | None = None


class EngineClient:
    """`locate` asks for the engine's endpoint, and raises while there is none."""

    def __init__(self, locate: Callable[[], Awaitable[Endpoint]], node_id: str, node_host: str) -> None:
        self.is_ready = False
        self._locate = locate
        self._node_id = node_id
        self._folder = Path(tempfile.mkdtemp(prefix="outrider-"))
        self._inbox = Inbox(self._folder / "ingress")
        self._network_address = self._inbox.open_to_network(node_host)
        self._outbox = Outbox()
        self._streams: dict[str, _Stream] = {}  # unfinished
        self._epoch: int | None = None

    async def start(self) -> None:
        self._attach(await self._locate())
        asyncio.get_running_loop().add_reader(self._inbox.socket.fileno(), self._read)
        self._read()
        self._follower = asyncio.create_task(self._follow_engine())

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[tuple[int, Output]], None]:
        """Yields (index, output) pairs. What piles up for a request while the caller is away comes as one output.

        Closing the generator aborts the requests that are unfinished.
        """
        wake = asyncio.Event()
        streams = {index: _Stream(request, wake) for index, request in enumerate(requests)}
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

    def _submit(self, stream: _Stream) -> None:
        assert self._epoch is not None
        request = replace(stream.request, resume_output_ids=stream.received_ids)
        self._outbox.send(self._scheduler, Submit(self._epoch, request, self._reply_to))

    def _abort(self, stream: _Stream, failure: str | None = None) -> None:
        if self._streams.pop(stream.request.request_id, None) and self._epoch is not None:
            self._outbox.send(self._scheduler, Abort(self._epoch, stream.request.request_id))
            stream.failure = failure
            stream.wake.set()

    def _read(self) -> None:
        for message in self._inbox.receive():
            if isinstance(message, Outputs) and message.epoch == self._epoch:
                for output in message.outputs:
                    self._take(output)

    def _take(self, output: Output) -> None:
        if (stream := self._streams.get(output.request_id)) is None:
            return
        stream.received_ids += output.token_ids
        if earlier := stream.unread:
            output = merge_outputs([earlier, output])
        stream.unread = output
        stream.wake.set()
        if output.finish_reason:
            del self._streams[output.request_id]

    def _attach(self, endpoint: Endpoint) -> None:
        self.is_ready = True
        if endpoint.epoch == self._epoch:
            return
        self._epoch = endpoint.epoch
        self._outbox.close()
        if endpoint.node_id == self._node_id:
            self._scheduler, self._reply_to = endpoint.local_address, self._inbox.local_address
        else:
            self._scheduler, self._reply_to = endpoint.network_address, self._network_address
        for stream in list(self._streams.values()):
            # Once only: the request itself may be what brings the engine down.
            if stream.was_resumed:
                self._abort(stream, "the engine failed twice during this request.")
            else:
                stream.was_resumed = True
                self._submit(stream)

    async def _follow_engine(self) -> None:
        last_seen_s = time.monotonic()
        while True:
            await asyncio.sleep(_LOCATE_PERIOD_S)
            try:
                self._attach(await asyncio.wait_for(self._locate(), _LOCATE_TIMEOUT_S))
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

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
