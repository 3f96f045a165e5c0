"""The routes of the Responses API."""

import asyncio
from contextlib import ExitStack
from functools import partial

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...actors.endpoint import EngineDown
from ...engine.requests.errors import GenerationError, RequestError
from ..door import Door
from ..generation import Generation
from ..logprob_formats import Json
from ..protocol import ChatBody
from ..transport import json_response
from .body import ITEMS, Item, ResponsesBody
from .reply import ResponseReply
from .store import ResponseStore, Stored

_EARLIER = "previous_response_id"


def _translate(body: ResponsesBody, previous: Stored | None) -> tuple[ChatBody, bytes]:
    """The chat request, and the conversation to store."""
    earlier: list[Item] = []
    if previous:
        output = msgspec.json.decode(previous.response)["output"]
        earlier = ITEMS.validate_json(previous.items) + ITEMS.validate_python(output)
    return body.as_chat(earlier), ITEMS.dump_json(earlier + body.input) if body.store else b""


class ResponsesApi:
    def __init__(self, generation: Generation, door: Door) -> None:
        self._generation, self._door, self._store = generation, door, ResponseStore()
        self._running: dict[str, tuple[ResponseReply, asyncio.Task[None]]] = {}  # in the background

    async def create(self, http: HttpRequest) -> Response:
        generation = self._generation
        body, run = await generation.read(http, ResponsesBody)
        previous = None
        if body.previous_response_id is not None:
            if body.previous_response_id in self._running:
                raise RequestError(f"{_EARLIER}: that response is still in progress. Wait for it.", _EARLIER)
            previous = self._store.get(body.previous_response_id, _EARLIER)
            run = generation.in_thread
        chat, items = await run(_translate, body, previous)

        def keep(response: Json) -> None:
            if body.store:
                self._store.put(response["id"], Stored(msgspec.json.encode(response), items))

        shape = partial(ResponseReply, body.settings(), keep)
        reply = await generation.prepare(chat, run, generation.prompter.chat_requests, shape)
        if not body.background:
            return await generation.answer(http, reply)
        self._run_in_background(http, reply)
        return json_response(reply.snapshot())

    def _run_in_background(self, http: HttpRequest, reply: ResponseReply) -> None:
        answering = self._generation.collector(http, reply)

        async def work() -> None:
            try:
                await answering()
                reply.whole()
            except (GenerationError, EngineDown) as error:
                reply.end_as("failed", str(error))

        # A drain and the limit on open requests count it, though its connection is gone.
        ending, task = ExitStack(), asyncio.create_task(work())
        ending.enter_context(self._door.holding())
        ending.callback(self._running.pop, reply.id)
        self._running[reply.id] = reply, task
        task.add_done_callback(lambda _: ending.close())

    async def retrieve(self, http: HttpRequest) -> Response:
        if http.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream: a stored response cannot be streamed. Remove it.", "stream")
        if running := self._running.get(response_id := http.path_params["id"]):
            return json_response(running[0].snapshot())
        return Response(self._store.get(response_id, "id").response, media_type="application/json")

    async def cancel(self, http: HttpRequest) -> Response:
        """One that has ended stays as it is."""
        await self._stop(http.path_params["id"])
        return await self.retrieve(http)

    async def delete(self, http: HttpRequest) -> Response:
        await self._stop(response_id := http.path_params["id"])
        self._store.get(response_id, "id")
        self._store.remove(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _stop(self, response_id: str) -> None:
        if (running := self._running.get(response_id)) and running[1].cancel():
            running[0].end_as("cancelled")
            await asyncio.wait([running[1]])
