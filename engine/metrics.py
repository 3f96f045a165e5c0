"""Prometheus series, under vLLM's names. Each role registers those that it owns."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from .capture.messages import OUTCOMES
from .config.engine_config import EngineConfig

LATENCY_BUCKETS_S = tuple(round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 2.5, 5, 7.5))
_SIZE_BUCKETS_BYTES = tuple(2.0**power for power in range(11, 36, 2))


def count_buckets(limit: int) -> tuple[float, ...]:
    """1, 2, 5, 10 and so on, as vLLM has them."""
    return tuple(
        digit * 10**power for power in range(len(str(limit))) for digit in (1, 2, 5) if digit * 10**power <= limit
    )


class _Series:
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        self._labels = {"model_name": config.model_name, "engine": str(dp_rank)}
        self._registry = registry

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(name, meaning, self._labels, registry=self._registry).labels(**self._labels)

    def _counters(self, name: str, meaning: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        family = Counter(name, meaning, [*self._labels, label], registry=self._registry)
        return {value: family.labels(**self._labels, **{label: value}) for value in values}

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, self._labels, registry=self._registry).labels(**self._labels)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = LATENCY_BUCKETS_S) -> Histogram:
        family = Histogram(name, meaning, self._labels, registry=self._registry, buckets=buckets)
        return family.labels(**self._labels)


class SchedulerMetrics(_Series):
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        super().__init__(config, dp_rank, registry)
        self.running = self._gauge("vllm:num_requests_running", "Requests that hold a slot.")
        self.waiting = self._gauge("vllm:num_requests_waiting", "Requests in the queue.")
        self.queued_tokens = self._gauge("outrider:queued_tokens", "Tokens of work that wait for a step.")
        self.depth_limit = self._gauge("outrider:draft_ceiling", "The most drafts for a request in a step.")
        self.cache_usage = self._gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that requests hold, 0 to 1.")
        self.preemptions = self._counter("vllm:num_preemptions", "Requests sent back to the queue for lack of blocks.")
        self.cache_queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.cache_hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.queue_time = self._histogram("vllm:request_queue_time_seconds", "From arrival to the first step.")
        self.prefill_time = self._histogram(
            "vllm:request_prefill_time_seconds", "From the first step to the first token."
        )
        self.decode_time = self._histogram("vllm:request_decode_time_seconds", "From the first token to the last.")
        self.inference_time = self._histogram("vllm:request_inference_time_seconds", "From the first step to the end.")
        lengths = count_buckets(config.max_model_len)
        self.prompt_length = self._histogram("vllm:request_prompt_tokens", "A request's prompt tokens.", lengths)
        self.output_length = self._histogram("vllm:request_generation_tokens", "A request's output tokens.", lengths)
        self.max_tokens = self._histogram("vllm:request_params_max_tokens", "The most that it could have had.", lengths)
        self.steps = self._counter("outrider:steps", "Steps committed.")
        self.graph_steps = self._counter("outrider:graph_steps", "Steps planned to run in CUDA graphs.")
        self.prefill_tokens = self._counter("outrider:prefill_tokens", "Prompt tokens computed here.")
        self.leased = self._gauge("outrider:kv_blocks_leased", "Blocks kept for other engines to read.")
        self.quarantined = self._gauge("outrider:kv_blocks_quarantined", "Blocks that a late read may still write to.")


class DraftMetrics(_Series):
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        super().__init__(config, dp_rank, registry)
        self.steps = self._counter("outrider:draft_steps", "Steps with drafts that the draft actor has followed.")
        self.acceptance = self._gauge("outrider:draft_acceptance", "The share of recent drafts that were accepted.")
        self.depth = self._gauge("outrider:draft_depth", "The most drafts of any request in the latest step.")
        self.collapsed = self._gauge("outrider:draft_acceptance_collapsed", "1 while almost no draft is accepted.")


class TransferMetrics(_Series):
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        super().__init__(config, dp_rank, registry)
        self.time = self._histogram("vllm:nixl_xfer_time_seconds", "From blocks being set aside until they are whole.")
        self.size = self._histogram("vllm:nixl_bytes_transferred", "Bytes read for a request.", _SIZE_BUCKETS_BYTES)
        self.failed = self._counter("vllm:nixl_num_failed_transfers", "Transfers to this engine that failed.")
        self.expired = self._counter("vllm:nixl_num_kv_expired_reqs", "Leases of this engine that ran out.")
        self.leases = self._counter("outrider:kv_leases", "Leases that this engine has given.")
        self.tokens = self._counter("outrider:kv_tokens_received", "Prompt tokens whose cache came from elsewhere.")


class CaptureMetrics(_Series):
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        super().__init__(config, dp_rank, registry)
        self.records = self._counters("outrider:capture_records", "Records of hidden states.", "outcome", OUTCOMES)
        self.is_on = self._gauge("outrider:capture_active", "1, or 0 once the quota or the disk has stopped capture.")
        self.used = self._gauge("outrider:capture_directory_bytes", "What counts against the quota, of all writers.")


class VerifierMetrics(_Series):
    def __init__(self, config: EngineConfig, dp_rank: int, registry: CollectorRegistry) -> None:
        super().__init__(config, dp_rank, registry)
        self.prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens of requests that reached an output.")
        self.generation_tokens = self._counter("vllm:generation_tokens", "Output tokens committed.")
        self.finished = self._counters(
            "vllm:request_success", "Requests ended.", "finished_reason", ("stop", "length", "abort", "error")
        )
        self.corrupted = self._counter(
            "vllm:corrupted_requests", "Requests failed for logits that left no token to draw."
        )
        self.drafts = self._counter("vllm:spec_decode_num_drafts", "Runs of draft tokens verified.")
        self.draft_tokens = self._counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted_tokens = self._counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        positions = map(str, range(config.num_speculative_tokens))
        self.accepted_at = self._counters(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by position.", "position", positions
        )
        self.first_token = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = self._histogram("vllm:inter_token_latency_seconds", "Between two outputs of a request.")
        self.per_token = self._histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean time for a token after its first."
        )
        self.end_to_end = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")


def relabel(families: Iterable[Metric], labels: dict[str, str]) -> list[Metric]:
    relabelled = list(families)
    for family in relabelled:
        family.samples = [sample._replace(labels=sample.labels | labels) for sample in family.samples]
    return relabelled


def render(families: Iterable[Metric]) -> str:
    """Each group has its own copy of a family, and Prometheus wants it named once."""
    merged: dict[str, Metric] = {}
    for family in families:
        first = merged.setdefault(family.name, family)
        if first is not family:
            first.samples += family.samples
    collector: Any = SimpleNamespace(collect=merged.values)
    return generate_latest(collector).decode()
