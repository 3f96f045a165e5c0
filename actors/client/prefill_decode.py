"""Disaggregated serving: sends each request to a prefill engine, and then with its KV lease to a decode engine."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from ...engine.requests.types import Output, Request, Sampling
from .endpoint import EngineDown
from .engine_client import EngineClient, OutputBatch


def _gains_from_prefill(request: Request) -> bool:
    """Decode computes the last token anyway, and the whole prompt when prompt logprobs are wanted."""
    return len(request.prompt_ids) > 1 and request.logprobs.num_prompt_top < 0


def _for_prefill(request: Request) -> Request:
    """Its one token is discarded. Decode samples the first token itself, under the request's own options."""
    kept = {name: getattr(request, name) for name in ("max_drafts", "cache_salt", "arrival_time_s", "priority")}
    max_len = len(request.prompt_ids) + 1
    return Request(request.request_id, request.prompt_ids, max_len, Sampling(0), wants_lease=True, **kept)


class PrefillDecodeProxy:
    """With `recomputes`, decode does the work while prefill is down."""

    def __init__(self, prefill: EngineClient, decode: EngineClient, recomputes: bool) -> None:
        self._prefill, self._decode, self._recomputes = prefill, decode, recomputes

    @property
    def dp_size(self) -> int:
        return self._decode.dp_size

    def require_engine(self) -> None:
        self._decode.require_engine()
        if not self._recomputes:
            self._prefill.require_engine()

    async def generate(
        self, requests: Sequence[Request], dp_rank: int | None = None, is_paced: bool = False
    ) -> AsyncGenerator[OutputBatch, None]:
        """As `EngineClient.generate`."""
        # A prompt's choices share one transfer.
        families: dict[str, list[Request]] = {}
        for request in filter(_gains_from_prefill, requests) if self._prefill.is_ready or not self._recomputes else ():
            families.setdefault(request.follows or request.request_id, []).append(request)
        held, cached_tokens = {each.request_id for family in families.values() for each in family}, dict[str, int]()
        prefilling = asyncio.create_task(self._prefill_all(families, cached_tokens))
        try:
            async with aclosing(self._decode.generate(requests, dp_rank, held, is_paced)) as batches:
                async for batch in batches:
                    yield [
                        (
                            index,
                            replace(each, num_cached_tokens=cached_tokens.get(each.request_id, each.num_cached_tokens)),
                        )
                        for index, each in batch
                    ]
        finally:
            prefilling.cancel()

    async def _prefill_all(self, families: dict[str, list[Request]], cached_tokens: dict[str, int]) -> None:
        """Each prompt goes to decode as soon as it is ready, since its lease holds blocks that the next one needs."""
        firsts = [_for_prefill(family[0]) for family in families.values()]
        try:
            async with aclosing(self._prefill.generate(firsts)) as batches:
                async for batch in batches:
                    for _, output in batch:
                        cached_tokens[output.request_id] = output.num_cached_tokens
                        self._hand_over(families.pop(output.request_id), output)
                    if self._recomputes and not self._prefill.has_replica:
                        break
        except EngineDown:
            pass
        finally:
            for family in families.values():
                self._hand_over(family, None)

    def _hand_over(self, family: list[Request], output: Output | None) -> None:
        first, *followers = (request.request_id for request in family)
        source = output.source if output else None
        if output and output.finish_reason == "error":
            self._decode.fail(first, str(output.stop_reason))
        elif source or self._recomputes:
            self._decode.proceed(first, source)
            for follower in followers:
                self._decode.proceed(follower)
        else:
            self._decode.fail(first, "the KV transfer failed: the prefill engine went down.")
