"""The real HTTP application and engine client over an engine in this thread, without Ray."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx

from outrider.actors.channel import Address, Inbox, Outbox
from outrider.actors.client.endpoint import Endpoint
from outrider.actors.client.engine_client import EngineClient
from outrider.actors.folders import SocketFolder
from outrider.deploy.api.generation import Generation
from outrider.deploy.api.openai.transfer_params import TransferGate
from outrider.deploy.api.prompter import Prompter
from outrider.deploy.api.routes import Api
from outrider.deploy.api.server.admission import AdmissionGate
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, ActorId
from outrider.engine.local import LocalEngine
from outrider.engine.messages import Outputs, Submit
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.prompts import PromptEncoder
from tests.support.engines import read_metrics, tiny_options


class LocalApi:
    def __init__(self, config, folder):
        self.engine, self.is_paused, self.submitted = LocalEngine(config), False, []
        self.inbox, self.outbox = Inbox(folder.path / "engine"), Outbox()
        self.client, self.gate = EngineClient(self._locate, 16, "node", "127.0.0.1"), AdmissionGate(config.options)
        prompter = Prompter(config, PromptEncoder(config.options))
        generation = Generation(config, prompter, self.client, TransferGate(None, list))
        application = Api(
            generation, SimpleNamespace(debug_routes=list, open_routes=list), SimpleNamespace(handlers=dict), self.gate
        ).application()
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://localhost")

    async def _locate(self, known_versions, trials):
        await asyncio.sleep(0.1 * bool(known_versions))
        return [Endpoint(0, "replica", True, 0, [Address("node", self.inbox.local_address, "")], 99)]

    async def run_engine(self):
        while True:
            for message in self.inbox.receive():
                if isinstance(message, Submit):
                    self.submitted.append(message.request)
                    self.reply_to = message.reply_to
                    self.engine.submit(message.request)
                elif hasattr(message, "request_id"):
                    self.engine._inboxes[ActorId(SCHEDULER)].append(message)
            if not self.is_paused and (outputs := self.engine.advance()):
                self.outbox.send(self.reply_to, Outputs(0, outputs))
            await asyncio.sleep(0 if self.engine.is_busy and not self.is_paused else 0.002)

    def call(self, method, path, key=None, **body):
        """It starts at once."""
        headers = {"x-api-key": key} if key else {}
        return asyncio.ensure_future(self.http.request(method, path, json=body or None, headers=headers))

    def metrics(self):
        return read_metrics(self.engine.metrics())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(config):
    api = LocalApi(config, folder := SocketFolder())
    await api.client.start()
    running = asyncio.create_task(api.run_engine())
    try:
        yield api
    finally:
        running.cancel()
        api.client.close()
        folder.remove()
        # Otherwise an error in the engine would show only as a request that times out.
        if running.done() and not running.cancelled():
            running.result()


def run_with_api(scenario, model, *drafter, **options):
    async def run():
        config = resolve(parse_options({"model": model, **tiny_options(*drafter, **options)}))
        async with serving(config) as api, asyncio.timeout(200):
            await scenario(api)

    asyncio.run(run())
