"""The routes of the Responses API."""

import asyncio
from contextlib import ExitStack
from functools import partial

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....actors.client.endpoint import EngineDown
from ....engine.requests.errors import GenerationError, RequestError
from ..generation import Generation
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody
from ..server.admission import admission_of
from ..server.bodies import MAX_BODY_BYTES, json_response
from ..server.tenants import Tenant, tenant_of
from .body import ResponsesBody
from .items import ITEMS, Item
from .reply import ResponseReply
from .store import ResponseStore, Stored
from .tools import Toolbox

_EARLIER = "previous_response_id"


def _translate(body: ResponsesBody, previous: Stored | None) -> tuple[ChatBody, Toolbox, bytes]:
    """The chat request, its tools, and the conversation to store."""
    earlier: list[Item] = []
    if previous:
        output = msgspec.json.decode(previous.response)["output"]
        earlier = ITEMS.validate_json(previous.items) + ITEMS.validate_python(output)
    items = ITEMS.dump_json(earlier + body.input) if body.store else b""
    if previous and len(items) > MAX_BODY_BYTES:
        raise RequestError(f"{_EARLIER}: the conversation exceeds {MAX_BODY_BYTES // 2**20} MiB. Shorten it.", _EARLIER)
    return body.as_chat(earlier), body.toolbox(earlier), items


def _key_of(http: HttpRequest) -> tuple[Tenant, str]:
    return tenant_of(http), http.path_params["id"]


class ResponsesApi:
    def __init__(self, generation: Generation) -> None:
        self._generation, self._store = generation, ResponseStore()
        self._running: dict[tuple[Tenant, str], tuple[ResponseReply, asyncio.Task[None]]] = {}  # in the background

    async def create(self, http: HttpRequest) -> Response:
        generation, tenant = self._generation, tenant_of(http)
        body, run = await generation.read(http, ResponsesBody)
        previous = None
        if body.previous_response_id is not None:
            if (tenant, body.previous_response_id) in self._running:
                raise RequestError(f"{_EARLIER}: that response is still in progress. Wait for it.", _EARLIER)
            previous = self._store.get(tenant, body.previous_response_id, _EARLIER)
            run = generation.in_thread
        chat, toolbox, items = await run(_translate, body, previous)

        def keep(response: Json) -> None:
            if body.store:
                self._store.put(tenant, response["id"], Stored(msgspec.json.encode(response), items))

        shape = partial(ResponseReply, await run(body.settings), toolbox, keep)
        reply = await generation.prepare(http, chat, run, generation.prompter.chat_requests, shape)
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
        ending, task, key = ExitStack(), asyncio.create_task(work()), (tenant_of(http), reply.id)
        ending.enter_context(admission_of(http).held())
        ending.callback(self._running.pop, key)
        self._running[key] = reply, task
        task.add_done_callback(lambda _: ending.close())

    async def retrieve(self, http: HttpRequest) -> Response:
        if http.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream: a stored response cannot be streamed. Remove it.", "stream")
        if running := self._running.get(key := _key_of(http)):
            return json_response(running[0].snapshot())
        return Response(self._store.get(*key, "id").response, media_type="application/json")

    async def cancel(self, http: HttpRequest) -> Response:
        """One that has ended stays as it is."""
        await self._stop(_key_of(http))
        return await self.retrieve(http)

    async def delete(self, http: HttpRequest) -> Response:
        await self._stop(key := _key_of(http))
        self._store.get(*key, "id")
        self._store.remove(*key)
        return json_response({"id": http.path_params["id"], "object": "response", "deleted": True})

    async def _stop(self, key: tuple[Tenant, str]) -> None:
        if (running := self._running.get(key)) and running[1].cancel():
            running[0].end_as("cancelled")
            await asyncio.wait([running[1]])
