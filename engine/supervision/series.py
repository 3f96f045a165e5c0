"""The Prometheus series that come from outside the roles."""

from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..config.resolved import EngineConfig
from ..layout import TARGET, Layout
from .board import DEVICE_BYTES
from .findings import Readings
from .hang_log import HangLog
from .ledger import RankCounts
from .report import COUNTERS


def rank_counts(layout: Layout, readings: Readings) -> RankCounts:
    return {
        layout.rank(seat): {name: int(reading.trace[word]) for name, (word, _) in COUNTERS.items()}
        for seat, reading in readings.items()
        if seat.role == TARGET
    }


def rank_series(layout: Layout, counts: RankCounts) -> list[Metric]:
    families: list[Metric] = []
    for name, (_, meaning) in COUNTERS.items():
        families.append(family := CounterMetricFamily(f"outrider:rank_{name}", meaning, labels=("engine", "rank")))
        for rank, each in counts.items():
            family.add_metric((str(layout.seat_of(rank).group), str(rank)), each[name])
    return families


def resident_series(size_bytes: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily("outrider:process_memory_bytes", "A process's resident memory.", labels=("process",))
    for name, size in size_bytes.items():
        family.add_metric((name.removeprefix("the "),), size)
    return family


def memory_series(layout: Layout, readings: Readings) -> list[Metric]:
    device = GaugeMetricFamily("outrider:device_memory_bytes", "Memory in use on a rank's GPU.", labels=("rank",))
    for seat, reading in readings.items():
        if seat.role == TARGET and reading.words[DEVICE_BYTES]:
            device.add_metric((str(layout.rank(seat)),), int(reading.words[DEVICE_BYTES]))
    resident = {layout.name(seat): each.resident_bytes for seat, each in readings.items() if each.is_alive}
    return [resident_series(resident), device]


def recovery_series(hangs: HangLog, is_ready: bool) -> list[Metric]:
    reports = CounterMetricFamily("outrider:hang_reports", "Hangs and deaths reported.", labels=("kind",))
    for kind, count in hangs.counts.items():
        reports.add_metric((kind,), count)
    meaning = "From the last report until the engine took requests again."
    return [
        reports,
        CounterMetricFamily("outrider:rebuilds", "Times that the engine came back after a fault.", hangs.num_rebuilds),
        GaugeMetricFamily("outrider:last_recovery_seconds", meaning, hangs.last_recovery_s),
        GaugeMetricFamily("outrider:engine_ready", "1, or 0 while the engine is rebuilt.", is_ready),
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
        "tensor_parallel_size": layout.tensor_size,
        "data_parallel_size": layout.num_groups,
        "expert_parallel": str(layout.spreads_experts).lower(),
        "drafter": config.draft_method or "none",
        "draft_passes": config.depth if config.head else 0,
        "acceptance_rule": rule,
    }
    family = GaugeMetricFamily("outrider:engine_info", "Always 1. Its labels describe the engine.", labels=list(facts))
    family.add_metric([str(value) for value in facts.values()], 1)
    return family
