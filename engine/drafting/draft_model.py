"""Drafts with a smaller model, which draws under the target's noise and keeps its KV in the scheduler's block ids.

It may fall behind the target by any distance, and touches its device only to draft or to catch up.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from ...kernels.limits import ON_DEVICE
from ...models.peers import Peers
from ..config.resolved import DRAFT_RUN_ROWS, EngineConfig
from ..execution.runner import ModelRunner, PendingPass
from ..execution.staging import Feed
from ..messages import Entry, Plan, Sampling
from .drafter import Followed

# The device counts tokens for the penalties only when it draws, and keeps few that are uncounted.
_MOST_UNCOUNTED = 64


@dataclass
class _Reading:
    request: Followed
    blocks: list[int] = field(default_factory=list)
    num_shared: int = 0  # positions that were written before it joined
    num_fed: int = 0  # positions written; within a step, rejected drafts too
    num_marked_blocks: int = 0
    num_announced_blocks: int = 0
    num_counted: int | None = None  # until the device has heard of the request


class ModelDrafter:
    def __init__(self, config: EngineConfig, pulse: Callable[[], None]) -> None:
        assert config.draft is not None
        self._config, self._block_size = config, config.options.block_size
        self.max_positions = config.draft.max_len
        self._runner = ModelRunner(config, config.draft, Peers(pulse=pulse), DRAFT_RUN_ROWS, is_target=False)
        self.footprint = self._runner.footprint
        self.times = self._runner.times.model if self._runner.times else None

    def allocate(self, num_blocks: int) -> None:
        self._runner.allocate(num_blocks)
        self._readings: dict[int, _Reading] = {}
        # A block in the prefix cache has the target's keys and values, but not always ours.
        self._is_written = bytearray(num_blocks)

    def pools(self) -> dict[str, tuple[Tensor, int]]:
        return self._runner.pools()

    def num_read(self, slot: int) -> int:
        return self._readings[slot].num_fed

    def begin_step(self, plan: Plan, followed: Mapping[int, Followed]) -> None:
        joins = {join.slot: join for join in plan.joins if join.slot in followed}
        self._readings |= {slot: _Reading(followed[slot]) for slot in joins}
        for entry in (entry for entry in plan.entries if entry.new_blocks and entry.slot in followed):
            reading, num_kept = self._readings[entry.slot], 0
            reading.blocks += entry.new_blocks
            if join := joins.get(entry.slot):
                num_kept = join.num_cached // self._block_size
                written = [*(self._is_written[block] for block in reading.blocks[:num_kept]), 0]
                reading.num_fed = join.num_cached if join.is_received else written.index(0) * self._block_size
                reading.num_shared = reading.num_fed
            for block in entry.new_blocks[num_kept:]:
                self._is_written[block] = False

    def propose(self, wanted: Mapping[int, int]) -> dict[int, list[int]]:
        """Takes the depths by slot, for requests that are not far behind."""
        depths, catch_ups = {}, []
        for slot, depth in wanted.items():
            token_ids = self._readings[slot].request.token_ids
            if (depth := min(depth, self.max_positions - len(token_ids) + 1)) > 0:
                depths[slot] = depth
        self._announce(list(depths))
        for slot, depth in depths.items():
            reading = self._readings[slot]
            token_ids = reading.request.token_ids
            catch_ups.append(Feed(slot, reading.num_fed, token_ids[reading.num_fed :].tolist(), 1))
            reading.num_fed, reading.num_counted = len(token_ids) + depth - 1, len(token_ids)

        # Each pass takes its tokens from the one before on the device, so all are launched before any is read.
        passes = self._launch(catch_ups)
        for level in range(1, max(depths.values(), default=0)):
            deeper = [slot for slot in depths if depths[slot] > level]
            passes += self._launch([Feed(slot, ON_DEVICE, [ON_DEVICE], 1, is_committed=False) for slot in deeper])
        drafts: dict[int, list[int]] = {slot: [] for slot in depths}
        for feeds, pending in passes:
            for feed, run in zip(feeds, pending.runs(), strict=True):
                # After a failed draw, the request's later passes yield nothing.
                drafts[feed.slot] += [token for token in run if token >= 0]
        return drafts

    def end_step(self, slots: list[int], read_ends: Mapping[int, int]) -> None:
        """Once the runs are known. Reading only now spares the first token a wait on a shared device."""
        for slot in slots:
            # Every draft that was fed before the newest token was accepted.
            reading = self._readings[slot]
            reading.num_fed = min(reading.num_fed, len(reading.request.token_ids) - 1)
        chunks = []
        for slot, end in read_ends.items():
            reading, end = self._readings[slot], min(end, self.max_positions)
            if (start := reading.num_fed) < end:
                chunks.append(Feed(slot, start, reading.request.token_ids[start:end].tolist(), 0))
                reading.num_fed = end
        self._announce([chunk.slot for chunk in chunks])
        self._launch(chunks)
        for reading in (self._readings[slot] for slot in slots):
            num_full = reading.num_fed // self._block_size
            for block in reading.blocks[reading.num_marked_blocks : num_full]:
                self._is_written[block] = True
            reading.num_marked_blocks = num_full

    def _announce(self, slots: list[int]) -> None:
        """Tells the device what it has missed of these requests."""
        joins, entries = [], []
        for slot in slots:
            reading = self._readings[slot]
            join, token_ids = reading.request.join, reading.request.token_ids
            if reading.num_counted is None or len(token_ids) - reading.num_counted > _MOST_UNCOUNTED:
                sampling = Sampling(join.sampling.seed) if self._config.speculation.drafts_greedily else join.sampling
                joins.append(replace(join, token_ids=list(token_ids), num_cached=reading.num_shared, sampling=sampling))
                reading.num_counted, reading.num_announced_blocks = len(token_ids), 0
            entries.append(Entry(slot, 0, 0, 0, False, reading.blocks[reading.num_announced_blocks :]))
            reading.num_announced_blocks = len(reading.blocks)
        self._runner.apply(joins, entries)

    def _launch(self, feeds: list[Feed]) -> list[tuple[list[Feed], PendingPass]]:
        return [
            (part, self._runner.launch(part, self._config.fits_graph([len(feed.token_ids) for feed in part])))
            for part in _in_passes(feeds, self._config.max_batch_rows)
        ]


def _in_passes(feeds: list[Feed], most_rows: int) -> Iterator[list[Feed]]:
    part: list[Feed] = []
    room = most_rows
    for feed in feeds:
        while len(feed.token_ids) > room:
            if room:
                part.append(feed._replace(token_ids=feed.token_ids[:room], num_draws=0))
                feed = feed._replace(start=feed.start + room, token_ids=feed.token_ids[room:])
            yield part
            part, room = [], most_rows
        part.append(feed)
        room -= len(feed.token_ids)
    if part:
        yield part
