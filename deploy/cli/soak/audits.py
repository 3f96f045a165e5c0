"""What a server's metrics must show: at any time, when it is idle, and over a whole run."""

from collections import defaultdict
from typing import NamedTuple

from .server import Series

_ZERO_AT_REST = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
_IN_STEP = {
    "steps": ("outrider:rank_steps_total",),
    "draft passes": ("outrider:rank_draft_passes_begun_total", "outrider:rank_draft_passes_ended_total"),
    "as their head's version": ("outrider:head_version",),
}
_MEMORY = {"outrider:process_memory_bytes": "{process}", "outrider:device_memory_bytes": "the GPU of rank {rank}"}
FEWEST_MEMORY_SAMPLES = 6
# Allocators take memory in pieces that a small process would show as a large share.
_MEMORY_SLACK_BYTES = 8 * 2**20


def engines_of(scrape: list[Series]) -> dict[str, dict[str, str]]:
    """Each replica's description, by its name."""
    return {each.labels["replica"]: each.labels for each in scrape if each.name == "outrider:engine_info"}


def trained_replicas(scrape: list[Series]) -> dict[str, float]:
    """Those with `online_training`, each with its newest head."""
    return {each.labels["replica"]: each.value for each in scrape if each.name == "outrider:trainer_promoted_version"}


def idle_violations(scrape: list[Series]) -> list[str]:
    """What an idle server should not show: a request, a held block, or ranks that disagree."""
    found = [f"{each.key} is {each.value:g}" for each in scrape if each.name in _ZERO_AT_REST and each.value]
    engines = engines_of(scrape)
    for what, names in _IN_STEP.items():
        counts = defaultdict(list)
        for each in (each for each in scrape if each.name in names):
            shares_all = engines[each.labels["replica"]]["expert_parallel"] == "true"
            counts[each.labels["replica"], shares_all or each.labels["engine"]].append(int(each.value))
        found += [
            f"the ranks of replica {replica} count {values} {what}"
            for (replica, _), values in counts.items()
            if len(set(values)) > 1
        ]
    return found


class CounterWatch:
    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self.risen: defaultdict[str, float] = defaultdict(float)  # by name, since the first scrape

    def falls_in(self, scrape: list[Series]) -> list[str]:
        falls, is_first = [], not self._last
        for each in (each for each in scrape if each.is_cumulative):
            before = self._last.get(key := each.key, each.value if is_first else 0.0)
            if each.value < before:
                falls.append(f"{key} fell from {before:g} to {each.value:g}")
            self._last[key] = each.value
            self.risen[each.name] += max(0.0, each.value - before)
        return falls


class Growth(NamedTuple):
    name: str
    earlier_bytes: float
    later_bytes: float

    def exceeds(self, share: float) -> bool:
        return self.later_bytes > self.earlier_bytes * (1 + share) + _MEMORY_SLACK_BYTES

    def __str__(self) -> str:
        return f"{self.name} went from {self.earlier_bytes / 2**20:.0f} to {self.later_bytes / 2**20:.0f} MiB"


class MemoryWatch:
    def __init__(self) -> None:
        self._samples: defaultdict[str, list[float]] = defaultdict(list)

    def note(self, scrape: list[Series]) -> None:
        for each in (each for each in scrape if each.name in _MEMORY):
            name = f"{_MEMORY[each.name].format_map(each.labels)} in {each.labels['replica']}"
            self._samples[name].append(each.value)

    def growths(self) -> list[Growth]:
        """Each process's peak in the last third of its samples, beside its peak before. The largest share is first.

        Peaks, since a process that was replaced starts small.
        """
        found = []
        for name, samples in self._samples.items():
            if len(samples) >= FEWEST_MEMORY_SAMPLES:
                cut = len(samples) * 2 // 3
                found.append(Growth(name, max(samples[:cut]), max(samples[cut:])))
        return sorted(found, key=lambda each: each.earlier_bytes / max(1.0, each.later_bytes))
