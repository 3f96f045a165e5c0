"""The HTTP application: its table of routes, and what guards each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any

import msgspec
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from ...engine.requests.types import Request
from .generation import Generation
from .messages.body import CountTokensBody, MessagesBody
from .messages.routes import MessagesApi
from .openai.model_cards import ModelCards
from .openai.protocol import BatchChatBody, ChatBody, CompletionBody
from .openai.replies import ChatReply, CompletionReply
from .openapi import describe_api
from .replies import Reply
from .responses.body import ResponsesBody
from .responses.routes import ResponsesApi
from .scaling import ScalingApi
from .server.admission import AdmissionGate
from .server.bodies import json_response
from .server.keys import Keys
from .server.middleware import make_application
from .status import StatusApi
from .tokens.routes import BODIES as GENERATE_BODIES
from .tokens.routes import GenerateApi
from .tokens.scoring import ScoringApi, ScoringBody
from .tokens.tokenizer_routes import DetokenizeBody, TokenApi, TokenizeBody
from .tracing import version

Handler = Callable[[HttpRequest], Awaitable[Response]]

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/chat/completions/batch": BatchChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/generative_scoring": ScoringBody,
    **GENERATE_BODIES,
}
# vLLM's routes that are not built, by the reason.
_UNSUPPORTED = {
    "Outrider only generates text. To score a text, use /generative_scoring or prompt_logprobs.": (
        *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/classify"),
        *("/pooling", "/v1/embeddings", "/v2/embed", "/v1/audio/transcriptions", "/v1/audio/translations"),
    ),
    "LoRA adapters are not supported. Merge the adapter into the weights.": (
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    ),
}


async def _refuse(reason: str, _: HttpRequest) -> Response:
    raise HTTPException(501, f"this route is not built: {reason}")


async def _version(_: HttpRequest) -> Response:
    return json_response({"version": version()})


async def _openapi(_: HttpRequest) -> Response:
    return Response(await asyncio.to_thread(_description), media_type="application/json")


@cache
def _description() -> bytes:
    return msgspec.json.encode(describe_api(_BODIES))


class Api:
    def __init__(self, generation: Generation, status: StatusApi, scaling: ScalingApi, gate: AdmissionGate) -> None:
        self._generation, self._status, self._scaling, self._gate = generation, status, scaling, gate
        self._keys, self._cards = Keys(generation.config.options), ModelCards(generation.config)
        self._responses = ResponsesApi(generation)

    def application(self) -> Starlette:
        generation, prompter, responses = self._generation, self._generation.prompter, self._responses
        messages, tokens = MessagesApi(generation), TokenApi(generation)
        generating: dict[str, Handler] = {
            "/v1/chat/completions": partial(self._complete, ChatBody, prompter.chat_requests, ChatReply),
            "/v1/completions": partial(self._complete, CompletionBody, prompter.completion_requests, CompletionReply),
            "/v1/chat/completions/batch": partial(self._complete, BatchChatBody, prompter.batch_requests, ChatReply),
            "/v1/responses": responses.create,
            "/v1/messages": messages.create,
            "/v1/messages/count_tokens": messages.count_tokens,
            "/tokenize": tokens.tokenize,
            "/detokenize": tokens.detokenize,
            "/generative_scoring": ScoringApi(generation).score,
            **GenerateApi(generation).handlers(),
        }
        unbuilt = {path: partial(_refuse, reason) for reason, paths in _UNSUPPORTED.items() for path in paths}
        others: list[tuple[str, Handler, Sequence[str]]] = [
            ("/v1/models", self._cards.list_all, ["GET"]),
            ("/v1/models/{name:path}", self._cards.retrieve, ["GET"]),
            ("/version", _version, ["GET"]),
            ("/openapi.json", _openapi, ["GET"]),
            *((path, handler, ["GET", "POST"]) for path, handler in unbuilt.items()),
            ("/v1/responses/{id}", responses.retrieve, ["GET"]),
            ("/v1/responses/{id}", responses.delete, ["DELETE"]),
            ("/v1/responses/{id}/cancel", responses.cancel, ["POST"]),
            *self._status.debug_routes(),
            *((path, handler, ["POST"]) for path, handler in self._scaling.handlers().items()),
        ]
        key, gate = Middleware(self._keys.guard), Middleware(self._gate.guard)
        routes = [
            *(Route(path, handler, methods=["POST"], middleware=[key, gate]) for path, handler in generating.items()),
            *(Route(path, handler, methods=methods, middleware=[key]) for path, handler, methods in others),
            *self._status.open_routes(),
        ]
        return make_application(routes, generation.config.options)

    async def _complete(
        self, schema: Any, translate: Callable[[Any], list[Request]], shape: type[Reply[Any]], http: HttpRequest
    ) -> Response:
        body, run = await self._generation.read(http, schema)
        return await self._generation.answer(http, await self._generation.prepare(http, body, run, translate, shape))
