"""The Prometheus series that come from outside the roles."""

from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..config.elastic import dp_sizes
from ..config.engine_config import EngineConfig
from ..config.parallel import TARGET, ParallelLayout
from .board import DEVICE_BYTES
from .findings import Snapshots
from .hang_log import HangLog
from .ledger import RankCounts
from .report import COUNTERS


def rank_counts(layout: ParallelLayout, snapshots: Snapshots) -> RankCounts:
    return {
        layout.rank(actor_id): {name: int(snapshot.trace[word]) for name, (word, _) in COUNTERS.items()}
        for actor_id, snapshot in snapshots.items()
        if actor_id.role == TARGET
    }


def rank_series(layout: ParallelLayout, counts: RankCounts) -> list[Metric]:
    families: list[Metric] = []
    for name, (_, meaning) in COUNTERS.items():
        families.append(family := CounterMetricFamily(f"outrider:rank_{name}", meaning, labels=("engine", "rank")))
        for rank, each in counts.items():
            actor_id = layout.actor_id_of(rank)
            # Only the last stage drafts, and ranks that show draft passes must agree on them.
            if not (actor_id.later_stages and name.startswith("draft_passes")):
                family.add_metric((str(actor_id.dp_rank), str(rank)), each[name])
    return families


def resident_series(size_bytes: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily("outrider:process_memory_bytes", "A process's resident memory.", labels=("process",))
    for name, size in size_bytes.items():
        family.add_metric((name.removeprefix("the "),), size)
    return family


def memory_series(layout: ParallelLayout, snapshots: Snapshots) -> list[Metric]:
    device = GaugeMetricFamily("outrider:device_memory_bytes", "Memory in use on a rank's GPU.", labels=("rank",))
    for actor_id, snapshot in snapshots.items():
        if actor_id.role == TARGET and snapshot.words[DEVICE_BYTES]:
            device.add_metric((str(layout.rank(actor_id)),), int(snapshot.words[DEVICE_BYTES]))
    resident = {layout.name(actor_id): each.resident_bytes for actor_id, each in snapshots.items() if each.is_alive}
    return [resident_series(resident), device]


def recovery_series(hangs: HangLog, num_ready_groups: int) -> list[Metric]:
    reports = CounterMetricFamily("outrider:hang_reports", "Hangs and deaths reported.", labels=("kind",))
    for kind, count in hangs.counts.items():
        reports.add_metric((kind,), count)
    meaning = "From the last report until the engine took requests again."
    return [
        reports,
        CounterMetricFamily("outrider:rebuilds", "Times that the engine came back after a fault.", hangs.num_rebuilds),
        GaugeMetricFamily("outrider:last_recovery_seconds", meaning, hangs.last_recovery_s),
        GaugeMetricFamily("outrider:engine_ready", "1, or 0 while no DP group takes requests.", num_ready_groups > 0),
        GaugeMetricFamily("outrider:dp_groups_ready", "DP groups that take requests.", num_ready_groups),
    ]


def info_series(config: EngineConfig) -> Metric:
    layout, speculation = config.layout, config.options.speculative_config
    rule = "none"
    if speculation:
        is_synthetic = speculation.rejection_sample_method == "synthetic"
        rule = "synthetic" if is_synthetic else "ratio" if speculation.uses_ratio_rule else "match"
    facts = {
        "device": config.device,
        "dtype": config.dtype,
        "logprobs_mode": config.options.logprobs_mode,
        "tensor_parallel_size": layout.tp_size,
        "pipeline_parallel_size": layout.pp_size,
        "data_parallel_size": layout.dp_size,
        "min_data_parallel_size": dp_sizes(config)[0],
        "max_data_parallel_size": dp_sizes(config)[-1],
        "expert_parallel": str(layout.uses_ep).lower(),
        "drafter": config.draft_method or "none",
        "draft_passes": config.num_draft_passes(config.num_speculative_tokens),
        "acceptance_rule": rule,
    }
    family = GaugeMetricFamily("outrider:engine_info", "Always 1. Its labels describe the engine.", labels=list(facts))
    family.add_metric([str(value) for value in facts.values()], 1)
    return family


def cache_series(config: EngineConfig, num_blocks: int) -> Metric:
    """llm-d's scheduler reads the size of the KV cache from these labels."""
    facts = {
        "block_size": config.options.block_size,
        "cache_dtype": config.options.kv_cache_dtype,
        "enable_prefix_caching": config.caches_prefixes,
        "num_gpu_blocks": num_blocks,
    }
    meaning = "Always 1. Its labels describe a DP group's KV cache."
    family = GaugeMetricFamily("vllm:cache_config_info", meaning, labels=["engine", *facts])
    for dp_rank in range(config.layout.dp_size):
        family.add_metric([str(value) for value in (dp_rank, *facts.values())], 1)
    return family
