"""Checks, on a server at rest, that one API key finds nothing of another's."""

import json
import random

from .server import Server

_PROMPT_TOKENS = 96


async def leaks_between(server: Server, keys: list[str], source_ids: list[int], context: int) -> list[str]:
    # Not from the soak's seed: a second run would find its own prompts cached.
    prompt = random.choices(source_ids, k=min(_PROMPT_TOKENS, context - 2))
    return await _cache_leaks(server, keys, prompt) + await _response_leaks(server, keys)


async def _cache_hits(server: Server) -> float:
    return sum(each.value for each in await server.scrape() if each.name == "vllm:prefix_cache_hits_total")


async def _cache_leaks(server: Server, keys: list[str], prompt: list[int]) -> list[str]:
    before = await _cache_hits(server)
    for key in keys:
        await server.complete({"prompt": prompt, "max_tokens": 1}, key=key)
    hits = await _cache_hits(server) - before
    return [f"a key found {hits:g} tokens of another's prompt in the prefix cache"] if hits > 0 else []


async def _response_leaks(server: Server, keys: list[str]) -> list[str]:
    owner, *others = keys
    status, text = await server.call("POST", "/v1/responses", owner, json={"input": "Hi", "max_output_tokens": 2})
    # A model without a chat template stores nothing.
    if status != 200:
        return [] if status == 400 else [f"POST /v1/responses gave {status}: {text[:300]!r}"]
    path = f"/v1/responses/{json.loads(text)['id']}"
    statuses = [(method, (await server.call(method, path, key))[0]) for key in others for method in ("GET", "DELETE")]
    await server.call("DELETE", path, owner)
    return [f"{method} of another key's response gave {status}" for method, status in statuses if status != 404]
