"""The server under test, as its routes show it."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

Json = dict[str, Any]

_RETRY_PERIOD_S = 0.25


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


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        self._session, self._url, self._timeout_s = session, url, timeout_s
        self.num_refusals = 0

    async def call(self, method: str, path: str, **options: Any) -> tuple[int, str]:
        try:
            async with asyncio.timeout(self._timeout_s):
                async with self._session.request(method, self._url + path, **options) as response:
                    return response.status, await response.text(errors="replace")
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

    async def complete(self, body: Json, leave_after: int | None = None) -> Answer:
        """Tries again while the server refuses new work. With `leave_after`, hangs up after so many tokens."""
        try:
            async with asyncio.timeout(self._timeout_s):
                while (answer := await self._try({**body, "return_token_ids": True}, leave_after)) is None:
                    self.num_refusals += 1
                    await asyncio.sleep(_RETRY_PERIOD_S)
                return answer
        except TimeoutError:
            raise ServerFailure(f"it did not end within {self._timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise ServerFailure(f"its connection failed with {error!r}") from None

    async def _try(self, body: Json, leave_after: int | None) -> Answer | None:
        answer = Answer()
        async with self._session.post(self._url + "/v1/completions", json=body) as response:
            if response.status == 503:
                return None
            if response.status != 200:
                raise ServerFailure(f"it got {response.status}: {(await response.text(errors='replace'))[:300]!r}")
            if not body.get("stream"):
                answer.add(await response.json())
                return answer
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.add(json.loads(line.removeprefix(b"data: ")))
                if leave_after is not None and len(answer.token_ids) >= leave_after:
                    response.close()
                    return answer
        if answer.finish_reason is None:
            raise ServerFailure(f"its stream broke off after {len(answer.token_ids)} tokens")
        return answer
