"""The Prometheus series of this process's ingress. Those that vLLM has keep its names and labels."""

from collections.abc import Sequence

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from ...engine.metrics import LATENCY_BUCKETS_S, count_buckets
from ...engine.requests.unknown_fields import collect_metrics as collect_unknown_fields
from ...engine.supervision.series import resident_series

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_registry = CollectorRegistry()


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, registry=_registry)


def _histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
    return Histogram(name, meaning, labels, registry=_registry, buckets=buckets)


_requests = _counter("http_requests", "HTTP requests that were answered.", "method", "status", "handler")
_refused = _counter("outrider:refused_requests", "HTTP requests that got a status of 400 or more.", "code", "handler")
_durations = _histogram("http_request_duration_seconds", "Until a reply's end.", (0.1, 0.5, 1), "method", "handler")
_fine_durations = _histogram("http_request_duration_highr_seconds", "The same, over all routes.", LATENCY_BUCKETS_S)
_num_choices = _histogram("vllm:request_params_n", "A prompt's choices.", count_buckets(20))
_longest_choice = _histogram(
    "vllm:request_max_num_generation_tokens", "The tokens of a prompt's longest choice.", count_buckets(10**6)
)


def count_request(method: str, handler: str, status: int, took_s: float) -> None:
    """`handler` is a route's pattern. No label takes a client's text, so their number is bounded."""
    method = method if method in _METHODS else "other"
    _requests.labels(method, f"{status // 100}xx", handler).inc()
    _durations.labels(method, handler).observe(took_s)
    _fine_durations.observe(took_s)
    if status >= 400:
        _refused.labels(status, handler).inc()


def num_changes() -> int:
    """Rises with each answered request that may have changed the engine's state."""
    samples = (sample for family in _requests.collect() for sample in family.samples)
    return int(sum(each.value for each in samples if each.name.endswith("_total") and each.labels["method"] != "GET"))


def count_choices(lengths: Sequence[int]) -> None:
    _num_choices.observe(len(lengths))
    _longest_choice.observe(max(lengths))


def collect_ingress_metrics() -> list[Metric]:
    families = [*_registry.collect(), *collect_unknown_fields()]
    for family in families:
        family.samples = [each for each in family.samples if not each.name.endswith("_created")]
    return [*families, resident_series({"ingress": psutil.Process().memory_info().rss})]
