"""The routes that render, generate and derender."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....engine.requests.errors import RequestError
from ....engine.requests.types import Request
from ..generation import Generation, Run
from ..messages.body import MessagesBody
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody, CompletionBody
from ..openai.replies import ChatReply, CompletionReply
from ..responses.body import ResponsesBody
from ..server.admission import admission_of
from ..server.bodies import LARGE_BODY_BYTES, json_response
from ..server.tenants import Tenant, tenant_of
from .body import GenerateBody
from .derender import ChoiceReplay, DerenderBody, Derenderer, sources_of
from .derender_body import ChatDerenderBody, CompletionDerenderBody, StreamState
from .render import generate_request
from .reply import GenerateReply

Handler = Callable[[HttpRequest], Awaitable[Response]]

BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions/render": ChatBody,
    "/v1/completions/render": CompletionBody,
    "/v1/messages/render": MessagesBody,
    "/v1/responses/render": ResponsesBody,
    "/inference/v1/generate": GenerateBody,
    "/v1/chat/completions/derender": ChatDerenderBody,
    "/v1/completions/derender": CompletionDerenderBody,
}
# A streamed choice that is not kept is replayed from its state, which costs as much as all its chunks so far.
_KEPT_REPLAYS = 256


async def _forbid(_: HttpRequest) -> Response:
    raise HTTPException(403, "this route is off. Start the server with enable_scale_out.")


class GenerateApi:
    def __init__(self, generation: Generation) -> None:
        self._generation, self._prompter = generation, generation.prompter
        self._derenderer = Derenderer(generation.prompter, generation.context)
        self._replays: dict[tuple[Tenant, type, str, int], ChoiceReplay] = {}  # the longest idle first

    def handlers(self) -> dict[str, Handler]:
        options = self._generation.config.options
        if not (options.enable_scale_out or options.tokens_only):
            return dict.fromkeys(BODIES, _forbid)
        by_action = {"render": self._render, "generate": self._generate, "derender": self._derender}
        return {path: partial(by_action[path.rpartition("/")[2]], schema) for path, schema in BODIES.items()}

    async def _read(self, http: HttpRequest, schema: Any) -> tuple[Any, Run]:
        """A short body can hold many tokens or a costly schema, so its work leaves the event loop too."""
        body, run = await self._generation.read(http, schema)
        return body, self._generation.off_loop(run)

    async def _render(self, schema: Any, http: HttpRequest) -> Response:
        body, run = await self._read(http, schema)
        if isinstance(body := await run(self._as_openai, body), ChatBody):
            body = await run(self._prompter.for_model, body)
        # With a seed of its own, it leaves the server's seeds as they are.
        requests = await run(self._prompter.requests, body.model_copy(update={"n": 1, "seed": 0}))
        admission_of(http).book(requests)
        is_chat, config, thinking = isinstance(body, ChatBody), self._generation.config, self._prompter.thinking
        prefix = (ChatReply if is_chat else CompletionReply).ID_PREFIX
        rendered = await run(lambda: [generate_request(body, each, prefix, config, thinking) for each in requests])
        return await run(json_response, rendered[0] if is_chat else rendered)

    def _as_openai(self, body: Any) -> ChatBody | CompletionBody:
        if isinstance(body, MessagesBody):
            return body.as_chat(self._generation.config.thinking_markers is not None, self._prompter.chat_token_ids)
        if isinstance(body, ResponsesBody):
            if body.previous_response_id is not None:
                param = "previous_response_id"
                raise RequestError(f"{param}: rendering reads no stored response. Send the whole input.", param)
            return body.as_chat([])
        return body

    async def _generate(self, schema: type[GenerateBody], http: HttpRequest) -> Response:
        generation = self._generation
        body, run = await generation.read(http, schema)

        def translate(chat: ChatBody) -> list[Request]:
            self._prompter.check_token_ids(body.token_ids, "token_ids")
            hint = self._prompter.thinking.hint_from(body.token_ids, body.reasoning_ended, bool(body.parse_context))
            return self._prompter.token_requests(chat, body.token_ids, "token_ids", hint)

        shape = partial(GenerateReply, body.request_id, body.output_mode)
        reply = await generation.prepare(http, await run(body.as_chat), run, translate, shape)
        return await generation.answer(http, reply)

    async def _derender(self, schema: Any, http: HttpRequest) -> Response:
        body, run = await self._read(http, schema)
        return await run(json_response, await (self._chunk if body.stream else self._whole)(http, body, run))

    async def _whole(self, http: HttpRequest, body: DerenderBody, run: Run) -> Json:
        sources = await run(sources_of, body)
        await run(self._derenderer.check, body, sources)
        requests = await run(lambda: list(map(self._derenderer.request_of, sources)))
        # Each choice may echo its prompt.
        pairs = zip(sources, requests, strict=True)
        admission_of(http).book([request for source, request in pairs for _ in source.generated.choices])
        return await run(self._derenderer.whole, body, sources, requests)

    async def _chunk(self, http: HttpRequest, body: DerenderBody, run: Run) -> Json:
        [source] = sources_of(body)
        await run(self._derenderer.check, body, [source])
        body.stream_state = state = body.stream_state or StreamState()
        keys = {each.index: (tenant_of(http), type(body), state.id, each.index) for each in source.generated.choices}
        # While they are out of the table, a second request for this chunk makes its own.
        replays = {index: self._replays.pop(key) for index, key in keys.items() if key in self._replays}
        derendered = await run(self._derenderer.chunk, body, source, replays)
        # A replay holds on to its request, so those of large ones are not kept.
        if admission_of(http).received_bytes <= LARGE_BODY_BYTES:
            going_on = [each.index for each in source.generated.choices if not each.finish_reason]
            self._replays.update({keys[index]: replays[index] for index in going_on})
        while len(self._replays) > _KEPT_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return derendered
