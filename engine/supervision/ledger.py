"""Keeps a replica's counters from falling when an actor is replaced, or the ranks begin a new epoch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

from prometheus_client import Metric

from ..config.parallel import ParallelLayout

RankCounts = Mapping[int, Mapping[str, int]]  # by rank, then by the counter's name
_CUMULATIVE = ("counter", "histogram")
_Key = tuple[str, str, tuple[tuple[str, str], ...]]  # family, sample, labels


class ActorLedger:
    """The summed counters and histograms of all the processes that have had one actor id."""

    def __init__(self) -> None:
        self._holder: Hashable = None
        self._families: dict[str, Metric] = {}
        self._earlier: defaultdict[_Key, float] = defaultdict(float)
        self._present: dict[_Key, float] = {}

    def note(self, holder: Hashable, families: Iterable[Metric]) -> None:
        if holder != self._holder:
            for key, value in self._present.items():
                self._earlier[key] += value
            self._holder, self._present = holder, dict.fromkeys(self._present, 0.0)
        for family in (each for each in families if each.type in _CUMULATIVE):
            self._families[family.name] = family
            for sample in (each for each in family.samples if not each.name.endswith("_created")):
                key = (family.name, sample.name, tuple(sample.labels.items()))
                # The answers to two scrapes can arrive in either order.
                self._present[key] = max(self._present.get(key, 0.0), sample.value)

    def totals(self) -> list[Metric]:
        families = {name: Metric(name, each.documentation, each.type) for name, each in self._families.items()}
        for key, value in self._present.items():
            family, sample, labels = key
            families[family].add_sample(sample, dict(labels), self._earlier[key] + value)
        return list(families.values())


class RankLedger:
    """A rank's board counts from zero in each epoch."""

    def __init__(self, layout: ParallelLayout) -> None:
        self._layout = layout
        self._epochs: dict[range, int] = {}  # by lockstep group
        self._earlier: dict[int, Counter[str]] = {rank: Counter() for rank in range(layout.num_ranks)}
        self._present: dict[int, Counter[str]] = {rank: Counter() for rank in range(layout.num_ranks)}

    def note(self, dp_ranks: range, epoch: int, counts: RankCounts) -> None:
        """Takes the counts of one lockstep group's ranks."""
        ranks = [self._layout.rank(actor_id) for dp_rank in dp_ranks for actor_id in self._layout.ranks_of(dp_rank)]
        if epoch != self._epochs.get(dp_ranks):
            self._epochs[dp_ranks] = epoch
            self._end_epoch(ranks)
        for rank in ranks:
            self._present[rank] |= Counter(counts.get(rank, {}))

    def _end_epoch(self, ranks: list[int]) -> None:
        """Counts a step that a fault cut short as complete, so that ranks differ only during a current fault."""
        for rank in ranks:
            self._earlier[rank] += self._present[rank]
            self._present[rank] = Counter()
        totals = [self._earlier[rank] for rank in ranks]
        steps, passes = (max(each[name] for each in totals) for name in ("steps", "draft_passes_begun"))
        for each in totals:
            each["steps"], each["draft_passes_begun"], each["draft_passes_ended"] = steps, passes, passes

    def totals(self) -> dict[int, Counter[str]]:
        return {rank: self._earlier[rank] + each for rank, each in self._present.items()}
