"""Clients that each send their next request when the last has ended, and time its tokens."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import aiohttp
import msgspec

# A first event holds the prompt's token ids.
_LONGEST_LINE_BYTES = 2**25
_SILENCE_S = 600


class RequestFailed(Exception):
    pass


class Reply(NamedTuple):
    token_ids: list[int]
    sent_s: float
    first_s: float
    last_s: float


async def _ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Reply:
    token_ids: list[int] = []
    arrivals_s, finish_reason, sent_s = [], None, time.perf_counter()
    encoded = msgspec.json.encode(body | {"stream": True, "return_token_ids": True})
    async with session.post(f"{url}/v1/completions", data=encoded) as reply:
        if reply.status != 200:
            raise RequestFailed(f"it got {reply.status}: {(await reply.text(errors='replace'))[:300]!r}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                arrivals_s.append(time.perf_counter())
                event = msgspec.json.decode(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RequestFailed(repr(event["error"]["message"]))
                token_ids += event["choices"][0]["token_ids"]
                finish_reason = event["choices"][0]["finish_reason"]
    if finish_reason is None:
        raise RequestFailed(f"its stream broke off after {len(token_ids)} tokens")
    return Reply(token_ids, sent_s, arrivals_s[0], arrivals_s[-1])


def ask_all(
    url: str, bodies: Sequence[dict[str, Any]], concurrency: int, on_reply: Callable[[], object] = lambda: None
) -> list[Reply]:
    """In the order of `bodies`."""
    replies: dict[int, Reply] = {}
    waiting = enumerate(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, body in waiting:
            replies[index] = await _ask(session, url, body)
            on_reply()

    async def connect(session: aiohttp.ClientSession) -> None:
        async with session.get(f"{url}/live") as reply:
            await reply.read()

    async def run() -> None:
        timeout, connector = aiohttp.ClientTimeout(sock_read=_SILENCE_S), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=_LONGEST_LINE_BYTES) as one:
            # Clients keep their connections, so opening them is not timed.
            await asyncio.gather(*(connect(one) for _ in range(concurrency)))
            await asyncio.gather(*(client(one) for _ in range(concurrency)))

    try:
        asyncio.run(run())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestFailed(f"its connection failed with {error!r}") from None
    return [replies[index] for index in range(len(bodies))]
