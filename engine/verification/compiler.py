"""Compiles grammars on threads, beside the steps. Open requests with the same grammar share one compile."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from ...kernels.sampling.thinking import Markers
from ..requests.grammars import LIMITS
from ..requests.types import Request
from .constraint import Constraint

# A costly compile can take a core and 1 GiB. The others have their own threads, and never queue behind one.
_COSTLY_THREADS, _USUAL_THREADS = 2, 8


def compile_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
    # The first mask builds much of the lexer.
    matcher.compute_bitmask()
    return matcher


@dataclass
class _Original:
    """A compiled grammar that has consumed no token. Each request gets a copy."""

    matcher: Future[LLMatcher]
    num_requests: int = 0


def _key_of(request: Request) -> tuple[str, str]:
    """The key has the salt, or a fast first token would reveal that another tenant uses a schema."""
    assert request.grammar is not None
    return request.cache_salt, request.grammar.source


class GrammarCompiler:
    def __init__(self, tokenizer: LLTokenizer | str, markers: Markers | None, end_texts: Sequence[str] = ()) -> None:
        self._tokenizer, self._markers, self._end_texts = tokenizer, markers, end_texts
        self._costly = ThreadPoolExecutor(_COSTLY_THREADS, thread_name_prefix="costly-grammar")
        self._usual = ThreadPoolExecutor(_USUAL_THREADS, thread_name_prefix="grammar")
        self._shared: dict[tuple[str, str], _Original] = {}
        self._requests: dict[str, Request] = {}
        self._uncopied: dict[str, Future[LLMatcher]] = {}
        self._copying: dict[str, Future[Constraint]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._uncopied or self._copying)

    def add(self, request: Request) -> None:
        assert request.grammar is not None and not isinstance(self._tokenizer, str)
        if (key := _key_of(request)) not in self._shared:
            pool = self._costly if request.grammar.is_costly else self._usual
            self._shared[key] = _Original(pool.submit(compile_matcher, self._tokenizer, request.grammar.source))
        self._shared[key].num_requests += 1
        self._requests[request.request_id], self._uncopied[request.request_id] = request, self._shared[key].matcher

    def take_ready(self) -> dict[str, Constraint]:
        for request_id in [request_id for request_id, matcher in self._uncopied.items() if matcher.done()]:
            original = self._uncopied.pop(request_id).result()
            self._copying[request_id] = self._usual.submit(self._copy, self._requests[request_id], original)
        ready = [request_id for request_id, constraint in self._copying.items() if constraint.done()]
        return {request_id: self._copying.pop(request_id).result() for request_id in ready}

    def _copy(self, request: Request, original: LLMatcher) -> Constraint:
        assert not isinstance(self._tokenizer, str)
        return Constraint(request, original.deep_copy(), self._tokenizer, self._markers, self._end_texts)

    def forget(self, request_id: str) -> None:
        """Once a request has ended, with a grammar or without."""
        if (request := self._requests.pop(request_id, None)) is None:
            return
        self._uncopied.pop(request_id, None)
        if copying := self._copying.pop(request_id, None):
            copying.cancel()
        original = self._shared[key := _key_of(request)]
        original.num_requests -= 1
        if not original.num_requests:
            self._shared.pop(key).matcher.cancel()

    def forget_all(self) -> None:
        for request_id in list(self._requests):
            self.forget(request_id)
