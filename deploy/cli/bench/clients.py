"""Clients that each send their next request when the last has ended, and time its tokens."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp
import msgspec

# A first event holds the prompt's token ids.
_LONGEST_LINE_BYTES = 2**25
_SILENCE_S = 600


class RequestFailed(Exception):
    pass


class Endpoint(NamedTuple):
    url: str
    model: str | None = None  # a request without one gets Outrider's own
    api_key: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


class Reply(NamedTuple):
    token_ids: list[int]
    sent_s: float
    first_s: float
    last_s: float
    gaps_s: Sequence[float] = ()  # between its events


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    error: Any = None


_EVENTS = msgspec.json.Decoder(_Event)


async def _ask(session: aiohttp.ClientSession, endpoint: Endpoint, body: dict[str, Any]) -> Reply:
    token_ids: list[int] = []
    arrivals_s, finish_reason, sent_s = [], None, time.perf_counter()
    named = {"model": endpoint.model} if endpoint.model else {}
    encoded = msgspec.json.encode(body | named | {"stream": True, "return_token_ids": True})
    async with session.post(f"{endpoint.url}/v1/completions", data=encoded, allow_redirects=False) as reply:
        if reply.status != 200:
            raise RequestFailed(f"it got {reply.status}: {(await reply.text(errors='replace'))[:300]!r}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = _EVENTS.decode(line.removeprefix(b"data: "))
                if event.error:
                    raise RequestFailed(f"its stream held the error {event.error!r:.300}")
                for choice in event.choices:
                    token_ids += choice.token_ids or ()
                    finish_reason = choice.finish_reason
                    arrivals_s += [time.perf_counter()] if choice.token_ids else []
    if finish_reason is None:
        raise RequestFailed(f"its stream broke off after {len(token_ids)} tokens")
    if not token_ids:
        raise RequestFailed("its reply had no token ids. The server must support return_token_ids")
    gaps_s = [later - earlier for earlier, later in pairwise(arrivals_s)]
    return Reply(token_ids, sent_s, arrivals_s[0], arrivals_s[-1], gaps_s)


def ask_all(
    endpoint: Endpoint,
    bodies: Sequence[dict[str, Any]],
    concurrency: int,
    on_reply: Callable[[], object] = lambda: None,
) -> list[Reply]:
    """In the order of `bodies`."""
    replies: dict[int, Reply] = {}
    waiting = enumerate(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, body in waiting:
            replies[index] = await _ask(session, endpoint, body)
            on_reply()

    async def connect(session: aiohttp.ClientSession) -> None:
        async with session.get(f"{endpoint.url}/live", allow_redirects=False) as reply:
            await reply.read()

    async def run() -> None:
        timeout, connector = aiohttp.ClientTimeout(sock_read=_SILENCE_S), aiohttp.TCPConnector(limit=0)
        headers = endpoint.headers | {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=timeout, read_bufsize=_LONGEST_LINE_BYTES
        ) as one:
            # Clients keep their connections, so opening them is not timed.
            await asyncio.gather(*(connect(one) for _ in range(concurrency)))
            await asyncio.gather(*(client(one) for _ in range(concurrency)))

    # With torch and transformers imported, a full collection would stall the clients for tenths of a second.
    gc.freeze()
    try:
        asyncio.run(run())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestFailed(f"its connection failed with {error!r}") from None
    except msgspec.DecodeError as error:
        raise RequestFailed(f"its stream is not one of completions ({error})") from None
    finally:
        gc.unfreeze()
    return [replies[index] for index in range(len(bodies))]
