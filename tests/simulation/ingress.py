"""The real `EngineClient` on fake channels, and users who hold each token against the right one."""

import asyncio
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from outrider.actors.client import engine_client as client_module
from outrider.actors.client.endpoint import EngineDown
from outrider.engine.requests.types import Request, Sampling, StopRules
from tests.simulation.actor_pool import NODE
from tests.support.fake_device import BLOCK, STOP, expected_output

MAX_LEN, DEPTH, LEASE_S = 32, 3, 0.8


class Ingress:
    """To its client, it is both the inbox and the outbox."""

    def __init__(self, world, name):
        self.world, self.local_address, self.mail, self.users, self.died_s = world, name, [], [], None
        self.socket = SimpleNamespace(fileno=lambda: name)
        fakes = {"Inbox": lambda _: self, "Outbox": lambda: self, "SocketFolder": lambda: SimpleNamespace(path=Path())}
        with patch.multiple(client_module, **fakes):
            self.client = client_module.EngineClient(self._locate, BLOCK, NODE, "")
        self.started = asyncio.create_task(self.client.start())

    async def _locate(self, known_versions, trials):
        endpoints = await self.world.supervisor.endpoints(known_versions, trials)
        await asyncio.sleep(self.world.rng.uniform(0, 0.005))
        return endpoints

    def open_to_network(self, host):
        return ""

    def receive(self):
        mail, self.mail = self.mail, []
        return mail

    def deliver(self, message):
        if self.died_s is None:
            self.mail.append(message)
            self.world.loop.readers[self.local_address]()

    def send(self, actor_id, message):
        return self.died_s is None and self.world.send(self.local_address, actor_id, message)

    def forget(self, address):
        pass

    def die(self):
        """No abort gets out."""
        self.died_s = self.world.now_s
        for task in (self.started, *getattr(self.client, "_tasks", ()), *self.users):
            task.cancel()

    def arrive(self, request_id, is_poison):
        self.users.append(user := asyncio.create_task(self._use(request_id, is_poison)))
        if not is_poison and self.world.rng.random() < 0.15:
            self._leave_within(0.2, user)
        return user

    def _leave_within(self, max_s, user):
        self.world.after(self.world.rng.uniform(0, max_s), lambda: self.world.seen.update(["abort"] * user.cancel()))

    async def _use(self, request_id, is_poison):
        await asyncio.shield(self.started)
        rng = self.world.rng
        prompt = [1] * rng.randrange(20) + rng.choices([1, 2], k=rng.randint(1, 6))
        max_len, stops = rng.randint(len(prompt) + 1, MAX_LEN), StopRules(token_ids=[STOP])
        request = Request(request_id, prompt, max_len, Sampling(0), stops, max_drafts=rng.randint(0, DEPTH))
        # As a proxy would: a stand-in goes first, and leaves a lease.
        if self.world.has_transfers and not is_poison and rng.random() < 0.8:
            placeholder = Request(f"{request_id}p", prompt, len(prompt) + 1, Sampling(0), stops, wants_lease=True)
            request = replace(request, source=(await self._answer(placeholder, False)).source)
            await asyncio.sleep(rng.choice([0, 0, 0.01, 0.1, rng.uniform(0.5, 1.5) * LEASE_S]))
            if rng.random() < 0.3:
                self._leave_within(0.05, asyncio.current_task())
        await self._answer(request, is_poison)

    async def _answer(self, request, is_poison):
        received, expected = [], expected_output(request)
        try:
            async with aclosing(self.client.generate([request])) as batches:
                async for batch in batches:
                    for _, output in batch:
                        if output.finish_reason == "error":
                            assert is_poison and "brought the engine down" in output.stop_reason, output
                            self.world.seen["conviction"] += 1
                            return output
                        received += output.token_ids
                        assert received == (expected if output.finish_reason else expected[: len(received)])
        except EngineDown as error:
            raise AssertionError(f"request {request.request_id} failed: {error}") from None
        return output
