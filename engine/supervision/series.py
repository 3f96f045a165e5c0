"""The watchdog's Prometheus series."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..layout import TARGET, Layout
from .findings import Readings
from .report import COUNTERS


def rank_series(model_name: str, layout: Layout, readings: Readings) -> list[Metric]:
    families: list[Metric] = []
    for name, (word, meaning) in COUNTERS.items():
        families.append(
            family := CounterMetricFamily(f"outrider:rank_{name}", meaning, labels=("model_name", "engine", "rank"))
        )
        for seat, reading in readings.items():
            if seat.role == TARGET and reading.has_started:
                family.add_metric((model_name, str(seat.group), str(layout.rank(seat))), int(reading.trace[word]))
    return families


def recovery_series(model_name: str, num_reports: int, last_recovery_s: float) -> list[Metric]:
    reports = CounterMetricFamily("outrider:hang_reports", "Hangs and deaths reported.", labels=("model_name",))
    reports.add_metric((model_name,), num_reports)
    meaning = "From the last report until the engine took requests again."
    recovery = GaugeMetricFamily("outrider:last_recovery_seconds", meaning, labels=("model_name",))
    recovery.add_metric((model_name,), last_recovery_s)
    return [reports, recovery]
