"""The routes of the Messages API."""

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ..generation import Generation
from ..server.bodies import json_response
from .body import CountTokensBody, MessagesBody
from .reply import MessageReply


class MessagesApi:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._can_think = generation.config.thinking_markers is not None

    async def create(self, http: HttpRequest) -> Response:
        generation = self._generation
        body, run = await generation.read(http, MessagesBody)
        chat = await run(body.as_chat, self._can_think, generation.prompter.chat_token_ids)
        reply = await generation.prepare(http, chat, run, generation.prompter.chat_requests, MessageReply)
        return await generation.answer(http, reply)

    async def count_tokens(self, http: HttpRequest) -> Response:
        body, run = await self._generation.read(http, CountTokensBody)
        tokenize = self._generation.prompter.chat_token_ids
        token_ids = await run(tokenize, await run(body.as_chat, self._can_think, tokenize))
        return json_response({"input_tokens": len(token_ids)})
