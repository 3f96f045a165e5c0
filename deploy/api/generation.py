"""The path of every generation request: from its body to the engine, and back as a reply or a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from ...actors.client.endpoint import EngineDown
from ...actors.client.engine_client import EngineClient, OutputBatch
from ...actors.client.prefill_decode import PrefillDecodeProxy
from ...engine.config.engine_config import EngineConfig
from ...engine.requests.errors import GenerationError, RequestError
from ...engine.requests.grammars import GrammarChecker
from ...engine.requests.types import Request
from .errors import STATUS, NotFound
from .grammar_pool import GrammarPool
from .openai.protocol import GenerationBody
from .openai.transfer_params import TransferGate
from .prompter import Prompter
from .replies import Reply, ReplyContext
from .server.admission import Admission, admission_of
from .server.bodies import LARGE_BODY_BYTES, json_response, parse_body, read_body
from .server.tenants import claim, tenant_of
from .tracing import ID_HEADER, Trace, fingerprint

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)
Body = TypeVar("Body", bound=GenerationBody)
Shaped = TypeVar("Shaped", bound=Reply[Any])

_GROUP_HEADER = "X-data-parallel-rank"
# Below this, a thread would cost more than the parsing and tokenising that it takes off the event loop.
_INLINE_BODY_BYTES = 8 * 2**10
# Far more than the cores, so that a quick request does not queue behind long prompts.
_WORKER_THREADS = 32
# A large body can take 120 MiB to parse, and more threads would only queue for the GIL ahead of the streams.
_LARGE_BODY_THREADS = 2
# Beyond this many logprobs, formatting a reply would stall the other streams.
_INLINE_LOGPROBS = 64
# Thinking that is not shown makes no events, and agents give up on a silent stream.
_LONGEST_SILENCE_S = 10


class Run(Protocol):
    """Does a request's work on the event loop, or off it."""

    def __call__(self, work: Callable[..., T], *args: Any) -> Awaitable[T]: ...


async def _inline(work: Callable[..., T], *args: Any) -> T:
    return work(*args)


def _on(threads: ThreadPoolExecutor) -> Run:
    async def run(work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, work, *args)

    return run


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events = events

    async def stream_response(self, send: Send) -> None:
        # A disconnect must abort the request now, not when the generator is collected.
        async with aclosing(self._events):
            await super().stream_response(send)


class Generation:
    def __init__(
        self, config: EngineConfig, prompter: Prompter, client: EngineClient | PrefillDecodeProxy, gate: TransferGate
    ) -> None:
        self.config, self.prompter, self._client, self._gate = config, prompter, client, gate
        self.context = ReplyContext(config, prompter.vocabulary, fingerprint(config))
        self.in_thread = _on(ThreadPoolExecutor(_WORKER_THREADS, thread_name_prefix="request"))
        self._for_large_body = _on(ThreadPoolExecutor(_LARGE_BODY_THREADS, thread_name_prefix="large-request"))
        self._grammars = GrammarPool(GrammarChecker(config, prompter.vocabulary.for_grammars))

    def _runner(self, is_slow: bool) -> Run:
        return self.in_thread if is_slow else _inline

    def off_loop(self, run: Run) -> Run:
        """For work that may be slow though its body is short."""
        return self.in_thread if run is _inline else run

    async def read(self, http: HttpRequest, schema: type[Schema]) -> tuple[Schema, Run]:
        """The body, and where work on one of its size is done."""
        raw = await read_body(http)
        run = self._for_large_body if len(raw) > LARGE_BODY_BYTES else self._runner(len(raw) > _INLINE_BODY_BYTES)
        body: Any = await run(parse_body, schema, raw)
        if body.model and body.model not in self.config.options.served_model_name:
            raise NotFound(f"the model {body.model[:200]!r} is not served here. See /v1/models.", "model")
        return body, run

    async def prepare(
        self,
        http: HttpRequest,
        body: Body,
        run: Run,
        translate: Callable[[Body], list[Request]],
        shape: Callable[..., Shaped],
    ) -> Shaped:
        """Whatever is wrong with a request shows here, before its reply begins."""
        requests = await (self.off_loop(run) if body.structured_outputs else run)(translate, body)
        admission_of(http).book(requests)
        if body.structured_outputs:
            requests = await self._grammars.check(tenant_of(http), requests, body.name_of("structured_outputs"))
        requests = await self._gate.apply(body.kv_transfer_params, claim(http, requests))
        self._client.require_engine()
        return shape(body, requests, self.context)

    async def answer(self, http: HttpRequest, reply: Reply[Any]) -> Response:
        if reply.is_streamed:
            return _EventStream(self._events(reply, self._outputs(http, reply)))
        # This task is cancelled when the client disconnects.
        await self.collector(http, reply)()
        scoring = reply.requests[0].logprobs
        return json_response(await self._runner(max(scoring.num_top, scoring.num_prompt_top) >= 0)(reply.whole))

    def collector(self, http: HttpRequest, reply: Reply[Any]) -> Callable[[], Awaitable[None]]:
        """Checks the headers now. The call gives `reply` all its outputs."""
        return partial(_collect, reply, self._outputs(http, reply))

    def _outputs(self, http: HttpRequest, reply: Reply[Any]) -> AsyncGenerator[OutputBatch, None]:
        dp_rank, dp_size = http.headers.get(_GROUP_HEADER), self._client.dp_size
        if dp_rank is not None and dp_rank not in map(str, range(dp_size)):
            raise RequestError(f"the header {_GROUP_HEADER} must be a number from 0 to {dp_size - 1}.")
        batches = self._client.generate(reply.requests, int(dp_rank) if dp_rank else None, is_paced=reply.is_streamed)
        return _traced(batches, Trace(http.headers.get(ID_HEADER, ""), reply.id, reply.requests), admission_of(http))

    async def _events(
        self, reply: Reply[Any], batches: AsyncGenerator[OutputBatch, None]
    ) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(batches):
                if opening := reply.stream_start():
                    yield opening
                sent_s = time.monotonic()
                async for batch in batches:
                    for index, output in batch:
                        if len(output.logprobs) + len(output.prompt_logprobs) > _INLINE_LOGPROBS:
                            events = await self.in_thread(reply.stream_part, index, output)
                        else:
                            events = reply.stream_part(index, output)
                        if events:
                            sent_s = time.monotonic()
                            yield events
                    if not batch or time.monotonic() - sent_s > _LONGEST_SILENCE_S:
                        sent_s = time.monotonic()
                        yield reply.keep_alive()
            closing = reply.stream_end()
        except (GenerationError, EngineDown) as error:
            closing = reply.stream_failure(STATUS[type(error)], str(error))
        yield closing


async def _collect(reply: Reply[Any], batches: AsyncGenerator[OutputBatch, None]) -> None:
    async with aclosing(batches):
        async for batch in batches:
            for index, output in batch:
                reply.collect(index, output)


async def _traced(
    batches: AsyncGenerator[OutputBatch, None], trace: Trace, admission: Admission
) -> AsyncGenerator[OutputBatch, None]:
    unfinished_reason = "abort"
    try:
        async with aclosing(batches):
            async for batch in batches:
                for index, output in batch:
                    trace.note(index, output)
                    admission.note_output(index)
                yield batch
    except EngineDown:
        unfinished_reason = "error"
        raise
    finally:
        trace.log(unfinished_reason)
