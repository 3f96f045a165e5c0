"""The server under test, as its routes show it."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

Json = dict[str, Any]
T = TypeVar("T")

_RETRY_PERIOD_S = 0.25
# What a proxy answers for an ingress that has died.
_FROM_A_PROXY = (500, 502)


class ServerFailure(Exception):
    """A valid request got no whole answer."""


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float
    is_cumulative: bool

    @property
    def key(self) -> str:
        return self.name + "{" + ",".join(f"{name}={value!r}" for name, value in sorted(self.labels.items())) + "}"


@dataclass
class Answer:
    request_id: str = ""
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    is_broken: bool = False
    prompt_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # with logprobs: each token's text
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)

    def add(self, event: Json) -> None:
        if "error" in event:
            raise ServerFailure(f"it ended after {len(self.token_ids)} tokens with {event['error']['message']!r}")
        [choice] = event["choices"]
        self.request_id, self.finish_reason = event["id"], choice["finish_reason"]
        self.token_ids += choice["token_ids"]
        self.text += choice["text"]
        self.prompt_ids = choice.get("prompt_token_ids", self.prompt_ids)
        if scores := choice["logprobs"]:
            self.pieces += scores["tokens"]
            self.logprobs += scores["token_logprobs"]
            self.top_logprobs += [sorted(top.values(), reverse=True) for top in scores["top_logprobs"]]


class _Broken(ServerFailure):
    """As a request ends when its ingress dies."""


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, timeout_s: float, keys: Sequence[str] = ()) -> None:
        self._session, self._url, self._timeout_s, self.keys = session, url, timeout_s, list(keys)
        self.num_refusals = 0
        self._outage_ended_s = -math.inf

    @contextmanager
    def losing_ingress(self) -> Iterator[None]:
        """The requests that are open at any time inside may break, and are then sent again."""
        self._outage_ended_s = math.inf
        try:
            yield
        finally:
            self._outage_ended_s = time.monotonic()

    def _headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key or self.keys[0]}"} if self.keys else {}

    async def _through_outage(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            began_s = time.monotonic()
            try:
                return await attempt()
            except (aiohttp.ClientError, _Broken):
                if began_s > self._outage_ended_s:
                    raise
            await asyncio.sleep(_RETRY_PERIOD_S)

    async def call(self, method: str, path: str, key: str | None = None, **options: Any) -> tuple[int, str]:
        async def attempt() -> tuple[int, str]:
            async with self._session.request(method, self._url + path, headers=self._headers(key), **options) as reply:
                text = await reply.text(errors="replace")
                if reply.status in _FROM_A_PROXY:
                    raise _Broken(f"{method} {path} gave {reply.status}: {text[:300]!r}")
                return reply.status, text

        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._through_outage(attempt)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerFailure(f"{method} {path} failed with {error!r}") from None

    async def read(self, path: str) -> str:
        """Waits while the engine is down."""
        deadline_s = asyncio.get_running_loop().time() + self._timeout_s
        while (reply := await self.call("GET", path))[0] == 503 and asyncio.get_running_loop().time() < deadline_s:
            await asyncio.sleep(_RETRY_PERIOD_S)
        if reply[0] != 200:
            raise ServerFailure(f"GET {path} gave {reply[0]}: {reply[1][:300]!r}")
        return reply[1]

    async def scrape(self) -> list[Series]:
        return [
            Series(sample.name, sample.labels, sample.value, family.type in ("counter", "histogram"))
            for family in text_string_to_metric_families(await self.read("/metrics"))
            for sample in family.samples
        ]

    async def hang_reports(self) -> list[Json]:
        return json.loads(await self.read("/debug/hangs"))["reports"]

    async def complete(self, body: Json, leave_after: int | None = None, key: str | None = None) -> Answer:
        """Tries again while the server refuses new work. With `leave_after`, hangs up after so many tokens."""
        attempt = partial(self._try, {**body, "return_token_ids": True}, leave_after, key)
        try:
            async with asyncio.timeout(self._timeout_s):
                while (answer := await self._through_outage(attempt)) is None:
                    self.num_refusals += 1
                    await asyncio.sleep(_RETRY_PERIOD_S)
                return answer
        except TimeoutError:
            raise ServerFailure(f"it did not end within {self._timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise ServerFailure(f"its connection failed with {error!r}") from None

    async def _try(self, body: Json, leave_after: int | None, key: str | None) -> Answer | None:
        answer, began_s = Answer(), time.monotonic()
        async with self._session.post(self._url + "/v1/completions", json=body, headers=self._headers(key)) as response:
            if response.status == 503:
                return None
            if response.status != 200:
                kind = _Broken if response.status in _FROM_A_PROXY else ServerFailure
                raise kind(f"it got {response.status}: {(await response.text(errors='replace'))[:300]!r}")
            if not body.get("stream"):
                answer.add(await response.json())
                return answer
            with suppress(aiohttp.ClientError):
                async for line in response.content:
                    if line.startswith(b"data: {") and line.endswith(b"\n"):
                        answer.add(json.loads(line.removeprefix(b"data: ")))
                    if leave_after is not None and len(answer.token_ids) >= leave_after:
                        response.close()
                        return answer
        if answer.finish_reason is None:
            if not answer.token_ids or began_s > self._outage_ended_s:
                raise _Broken(f"its stream broke off after {len(answer.token_ids)} tokens")
            # What came before its ingress was killed is judged, as an aborted answer is.
            answer.is_broken = True
        return answer
