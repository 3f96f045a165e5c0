"""Admission control: counts an ingress's sequences, tokens and large bodies, and refuses requests when full or
draining.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....actors.client.endpoint import EngineDown
from ....engine.config.options import Options
from ....engine.requests.errors import RequestError
from ....engine.requests.types import Request
from .bodies import LARGE_BODY_BYTES, MAX_BODY_BYTES

SHUTTING_DOWN = "the server is shutting down. Send the request to another."
_SCOPE_KEY = "outrider.admission"
_CHARS_PER_TOKEN = 4
# Summed over all open requests, without each one's first MiB. So large bodies block only each other.
_MAX_BODY_BYTES = 32 * MAX_BODY_BYTES


def _queued_tokens(request: Request) -> int:
    """Its prompt, and whatever else of any length each of its copies takes to the engine."""
    asked = request.processing
    lists = (request.prompt_ids, request.prediction, request.stops.token_ids, asked.allowed_ids or (), asked.biases)
    texts = (request.grammar.source if request.grammar else "", *request.stops.strings)
    return sum(map(len, (*lists, *asked.bad_words))) + sum(map(len, texts)) // _CHARS_PER_TOKEN


def _full(what: str, option: str) -> HTTPException:
    return HTTPException(429, f"the server has {what}, and {option}. Try again shortly.", {"Retry-After": "1"})


class AdmissionGate:
    """A limit never refuses a request that is alone, since it could only retry for ever."""

    def __init__(self, options: Options) -> None:
        self.max_sequences, self.most_tokens = options.max_num_queued_reqs, options.max_num_queued_tokens
        self.num_sequences = self.num_tokens = self.body_bytes = 0
        self._is_open, self._is_empty = True, asyncio.Event()
        self._is_empty.set()

    def require_open(self) -> None:
        if not self._is_open:
            raise EngineDown(SHUTTING_DOWN)

    def require_room(self, num_sequences: int, num_tokens: int, num_own: int = 0) -> None:
        """`num_own` of the sequences are counted already."""
        if (others := self.num_sequences - num_own) and others + num_sequences > self.max_sequences:
            raise _full(f"{others} open sequences", f"its max_num_queued_reqs is {self.max_sequences}")
        if self.num_tokens and self.num_tokens + num_tokens > self.most_tokens:
            raise _full(f"{self.num_tokens} queued tokens", f"its max_num_queued_tokens is {self.most_tokens}")

    def count(self, num_sequences: int, num_tokens: int) -> None:
        self.num_sequences += num_sequences
        self.num_tokens += num_tokens
        if self.num_sequences:
            self._is_empty.clear()
        else:
            self._is_empty.set()

    def guard(self, route: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            self.require_open()
            self.require_room(1, 0)
            admission = scope[_SCOPE_KEY] = Admission(self, receive)
            with admission.held():
                await route(scope, admission.receive, send)

        return guarded

    async def close(self, timeout_s: float) -> None:
        """Returns once the last reply is sent, or after the timeout."""
        self._is_open = False
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._is_empty.wait()


class Admission:
    """One HTTP request's share. It counts as one sequence until its body is known."""

    def __init__(self, gate: AdmissionGate, receive: Receive) -> None:
        self._gate, self._receive, self._num_holders, self._num_sequences = gate, receive, 0, 1
        self.received_bytes = self._counted_bytes = 0
        self._queued_tokens: dict[int, int] = {}  # by choice, until its first output
        gate.count(1, 0)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The share is returned when its last holder exits."""
        self._num_holders += 1
        try:
            yield
        finally:
            self._num_holders -= 1
            if not self._num_holders:
                self._gate.count(-self._num_sequences, -sum(self._queued_tokens.values()))
                self._gate.body_bytes -= self._counted_bytes

    async def receive(self) -> Message:
        """Bytes count as they arrive, so that a Content-Length alone reserves nothing."""
        message = await self._receive()
        self.received_bytes += len(message.get("body", b""))
        if (more := self.received_bytes - LARGE_BODY_BYTES - self._counted_bytes) > 0:
            if self._gate.body_bytes + more > _MAX_BODY_BYTES:
                raise _full("other large requests open", f"holds at most {_MAX_BODY_BYTES // 2**20} MiB of them")
            self._gate.body_bytes += more
            self._counted_bytes += more
        return message

    def book(self, requests: Sequence[Request]) -> None:
        sizes = list(map(_queued_tokens, requests))
        if sizes[1:] and sum(sizes) > self._gate.most_tokens:
            raise RequestError(
                f"its {len(sizes)} choices hold {sum(sizes)} tokens, and this server's max_num_queued_tokens is "
                f"{self._gate.most_tokens}. Lower n, or send fewer prompts at once.",
                "n",
            )
        self._gate.require_room(len(sizes), sum(sizes), self._num_sequences)
        self._gate.count(len(sizes) - self._num_sequences, sum(sizes))
        self._num_sequences, self._queued_tokens = len(sizes), dict(enumerate(sizes))

    def note_output(self, index: int) -> None:
        """From here on, the KV pool bounds that choice's tokens."""
        if num_tokens := self._queued_tokens.pop(index, 0):
            self._gate.count(0, -num_tokens)


def admission_of(http: HttpRequest) -> Admission:
    return http.scope[_SCOPE_KEY]
