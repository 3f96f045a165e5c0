"""The ingress's link, against a scripted engine."""

import asyncio
from contextlib import aclosing

import pytest

from outrider.actors import client as client_module
from outrider.actors.channel import Inbox, Outbox
from outrider.actors.client import EngineClient
from outrider.actors.group import Endpoint, EngineDown
from outrider.engine.messages import Output, Outputs, Request, Sampling

REQUEST = Request("a", [1], 9, Sampling(0))


class ScriptedEngine:
    """Lives on another node, so everything crosses TCP."""

    def __init__(self, folder):
        self.inbox, self.outbox, self.epoch = Inbox(folder / "engine"), Outbox(), 1
        self.address = self.inbox.open_to_network("127.0.0.1")

    async def locate(self):
        if self.epoch is None:
            raise EngineDown("down")
        return Endpoint(self.epoch, "another node", "ipc:///unreachable", self.address)

    async def next_message(self):
        while not (messages := self.inbox.receive()):
            await asyncio.sleep(0.01)
        return messages[0]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(client_module, "_LOCATE_PERIOD_S", 0.01)
    monkeypatch.setattr(client_module, "_RESUME_TIMEOUT_S", 0.2)

    async def connected(scenario):
        engine = ScriptedEngine(tmp_path)
        client = EngineClient(engine.locate, "this node", "127.0.0.1")
        await client.start()
        async with asyncio.timeout(20), aclosing(client.generate([REQUEST])) as stream:
            first = asyncio.ensure_future(anext(stream))
            reply_to = (await engine.next_message()).reply_to

            def say(epoch, *tokens):
                engine.outbox.send(reply_to, Outputs(epoch, [Output("a", [token], str(token)) for token in tokens]))

            say(1, 5)
            assert await first == [(0, Output("a", [5], "5"))]
            await scenario(engine, stream, say)
        client.close()

    return lambda scenario: asyncio.run(connected(scenario))


def test_waiting_outputs_merge_and_a_new_epoch_resumes_once(run):
    async def scenario(engine, stream, say):
        say(1, 6, 7)
        assert await anext(stream) == [(0, Output("a", [6, 7], "67"))]
        engine.epoch = 2
        resumed = await engine.next_message()
        assert (resumed.epoch, resumed.request.resume_output_ids) == (2, [5, 6, 7])
        say(1, 0)
        say(2, 8)
        assert await anext(stream) == [(0, Output("a", [8], "8"))]
        engine.epoch = 3
        with pytest.raises(EngineDown, match="failed twice"):
            await anext(stream)

    run(scenario)


def test_a_request_fails_when_no_engine_comes_back(run):
    async def scenario(engine, stream, say):
        engine.epoch = None
        with pytest.raises(EngineDown, match="was not back"):
            await anext(stream)

    run(scenario)
