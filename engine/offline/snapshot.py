"""Metrics as objects, in the shape of vLLM's `LLM.get_metrics`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]  # a counter for each draft position


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # cumulative, by upper bound


def read_snapshot(text: str) -> list[Metric]:
    families = (each for each in text_string_to_metric_families(text) if not each.name.endswith("_created"))
    return [metric for family in families for metric in _metrics_of(family)]


def _metrics_of(family: prometheus_client.Metric) -> Iterator[Metric]:
    name = family.name
    series: defaultdict[tuple[tuple[str, str], ...], dict[str, float]] = defaultdict(dict)
    for sample in family.samples:
        own_labels = dict(sample.labels)
        key = own_labels.pop("le", None) or own_labels.pop("position", None) or sample.name.removeprefix(name)
        series[tuple(own_labels.items())][key] = sample.value
    for pairs, values in series.items():
        labels = dict(pairs)
        if family.type == "histogram":
            count, total = int(values.pop("_count")), values.pop("_sum")
            yield Histogram(name, labels, count, total, {bound: int(value) for bound, value in values.items()})
        elif "0" in values:
            yield Vector(name, labels, [int(values[position]) for position in sorted(values, key=int)])
        else:
            [value] = values.values()
            yield Counter(name, labels, int(value)) if family.type == "counter" else Gauge(name, labels, value)
