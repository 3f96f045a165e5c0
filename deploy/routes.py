"""The HTTP application, and its routes for generation."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Send

from ..actors.client import EngineClient
from ..actors.endpoint import EngineDown
from ..actors.relay import Relay
from ..engine.config.resolved import EngineConfig
from ..engine.messages import Request
from ..engine.requests.errors import GenerationError, RequestError
from ..engine.requests.factory import RequestFactory
from ..engine.requests.params import DEFAULT_COMPLETION_TOKENS
from ..engine.text.prompts import PromptEncoder
from .door import Door
from .protocol import ChatBody, CompletionBody, GenerationBody
from .replies import ChatReply, CompletionReply, Json, Reply, error_body
from .status import StatusApi
from .transfer_params import TransferGate
from .transport import json_response, parse_body, read_body

Body = TypeVar("Body", bound=GenerationBody)
T = TypeVar("T")

_GROUP_HEADER = "X-data-parallel-rank"
# Below this, a thread would cost more than the parsing and tokenising that it takes off the event loop.
_INLINE_BODY_BYTES = 8 * 2**10
# Far more than the cores, so that a quick request does not queue behind slow grammars.
_WORKER_THREADS = 32
# Beyond this many logprobs, formatting a reply would stall the other streams.
_INLINE_SCORES = 64


class UnknownModel(RequestError):
    pass


_STATUS = {UnknownModel: 404, RequestError: 400, GenerationError: 500, EngineDown: 503}


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _error_response(_: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(error_body(error.status_code, error.detail), error.status_code)
    status = _STATUS[type(error)]
    return json_response(error_body(status, str(error), getattr(error, "param", None)), status)


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events = events

    async def stream_response(self, send: Send) -> None:
        # A disconnect must abort the request now, not when the generator is collected.
        async with aclosing(self._events):
            await super().stream_response(send)


class Api:
    def __init__(
        self,
        config: EngineConfig,
        encoder: PromptEncoder,
        client: EngineClient | Relay,
        gate: TransferGate,
        status: StatusApi,
    ) -> None:
        self._config = config
        self._encoder = encoder
        self._client = client
        self._gate, self._status = gate, status
        self._factory = RequestFactory(config)
        self._workers = ThreadPoolExecutor(_WORKER_THREADS, thread_name_prefix="request")
        self._started_s = int(time.time())

    def application(self, door: Door) -> Starlette:
        guard = [Middleware(door.guard)]
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"], middleware=guard),
            Route("/v1/completions", self._completions, methods=["POST"], middleware=guard),
            Route("/v1/models", self._models),
            *self._status.routes(),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys((*_STATUS, HTTPException), _error_response))

    async def _models(self, _: HttpRequest) -> Response:
        card = {"object": "model", "created": self._started_s, "owned_by": "outrider"}
        names = self._config.options.served_model_name
        cards = [{"id": name, **card, "max_model_len": self._config.max_model_len} for name in names]
        return json_response({"object": "list", "data": cards})

    async def _chat(self, http: HttpRequest) -> Response:
        return await self._serve(http, ChatBody, self._chat_requests, ChatReply)

    async def _completions(self, http: HttpRequest) -> Response:
        return await self._serve(http, CompletionBody, self._completion_requests, CompletionReply)

    def _chat_requests(self, body: ChatBody) -> list[Request]:
        messages = [message.for_template() for message in body.messages]
        text = self._encoder.render_chat(
            messages, bool(body.add_generation_prompt), body.continue_final_message, body.chat_template_kwargs
        )
        return self._requests(text, body, body.add_special_tokens, None)

    def _completion_requests(self, body: CompletionBody) -> list[Request]:
        settings = (body, body.add_special_tokens, DEFAULT_COMPLETION_TOKENS)
        return [request for prompt in body.prompt for request in self._requests(prompt, *settings)]

    def _requests(
        self, prompt: str | list[int], body: GenerationBody, add_special_tokens: bool, default_max_tokens: int | None
    ) -> list[Request]:
        limit = self._config.max_model_len
        context = f"this model's maximum context length of {limit} tokens"
        if isinstance(prompt, str):
            if len(prompt) > limit * self._encoder.longest_token_chars:
                raise RequestError(f"the prompt's {len(prompt)} characters exceed {context}. Shorten it.", "prompt")
            prompt = self._encoder.encode(prompt, add_special_tokens)
        requests = self._factory.make(prompt, body.for_engine(), default_max_tokens)
        if body.max_tokens and len(prompt) + body.max_tokens > limit:
            raise RequestError(
                f"{len(prompt)} prompt tokens and max_tokens of {body.max_tokens} exceed {context}. "
                f"Lower max_tokens to {limit - len(prompt)}, or shorten the prompt.",
                "max_tokens",
            )
        return requests

    async def _run(self, is_slow: bool, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *args) if is_slow else work(*args)

    def _parse(self, schema: type[Body], raw: bytes) -> Body:
        body = parse_body(schema, raw)
        if body.model and body.model not in self._config.options.served_model_name:
            raise UnknownModel(f"the model {body.model[:200]!r} is not served here. See /v1/models.", "model")
        return body

    def _wanted_group(self, http: HttpRequest) -> int | None:
        given, num_groups = http.headers.get(_GROUP_HEADER), self._config.layout.num_groups
        if given is not None and given not in map(str, range(num_groups)):
            raise RequestError(f"the header {_GROUP_HEADER} must be a number from 0 to {num_groups - 1}.")
        return None if given is None else int(given)

    async def _serve(
        self,
        http: HttpRequest,
        schema: type[Body],
        translate: Callable[[Body], list[Request]],
        shape: type[Reply[Body]],
    ) -> Response:
        raw, group = await read_body(http), self._wanted_group(http)
        is_large = len(raw) > _INLINE_BODY_BYTES
        body = await self._run(is_large, self._parse, schema, raw)
        requests = await self._run(is_large or body.structured_outputs is not None, translate, body)
        requests = await self._gate.apply(body.kv_transfer_params, requests)
        self._client.require_engine()
        reply = shape(body, requests, self._config, self._factory.vocabulary)
        if body.stream:
            return _EventStream(self._events(reply, group))
        # This task is cancelled when the client disconnects.
        async with aclosing(self._client.generate(requests, group)) as batches:
            async for batch in batches:
                for index, output in batch:
                    reply.collect(index, output)
        scoring = requests[0].scoring
        return json_response(await self._run(max(scoring.num_top, scoring.num_prompt_top) >= 0, reply.whole))

    async def _events(self, reply: Reply[Any], group: int | None) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(self._client.generate(reply.requests, group, is_paced=True)) as batches:
                async for batch in batches:
                    if not batch:
                        yield b": keep-alive\n\n"
                    for index, output in batch:
                        is_slow = len(output.scores) + len(output.prompt_scores) > _INLINE_SCORES
                        yield _event(await self._run(is_slow, reply.chunk, index, output))
            closing = reply.closing_chunks()
        except (GenerationError, EngineDown) as error:
            closing = [error_body(_STATUS[type(error)], str(error))]
        yield b"".join(map(_event, closing)) + b"data: [DONE]\n\n"
