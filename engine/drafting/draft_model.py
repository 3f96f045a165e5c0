"""Drafts with a smaller model, which draws under the target's noise and keeps its KV in the scheduler's block ids."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace
from torch import Tensor

from ...kernels.progress import ON_DEVICE
from ...models.peers import Peers
from ..config.resolved import EngineConfig
from ..execution.runner import ModelRunner, PendingPass
from ..execution.staging import Feed
from ..messages import DECODING, Join, Plan, Sampling
from .drafter import Ask, Drafter


class ModelDrafter(Drafter):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        assert config.draft is not None
        self._max_positions = config.draft.max_len
        self._peers = Peers()
        self._runner = ModelRunner(config, config.draft, self._peers, run_rows=2, is_target=False)
        self.footprint = self._runner.footprint
        self._joins: dict[int, Join] = {}
        self._num_fed: dict[int, int] = {}  # positions written, rejected drafts included

    def show_progress(self, pulse: Callable[[], None]) -> None:
        self._peers.pulse = pulse

    def allocate(self, num_blocks: int) -> None:
        self._runner.allocate(num_blocks)

    def pools(self) -> dict[str, tuple[Tensor, int]]:
        return self._runner.pools()

    def begin_step(self, plan: Plan) -> None:
        joins = plan.joins
        if self.config.speculation.drafts_greedily:
            joins = [replace(join, sampling=Sampling(join.sampling.seed)) for join in joins]
        self._runner.apply(joins, plan.entries)
        for join in plan.joins:
            self._joins[join.slot] = join
            self._num_fed[join.slot] = len(join.token_ids)

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        depths = {ask.slot: min(ask.max_drafts, self._max_positions - len(ask.token_ids) + 1) for ask in asks}
        catch_ups = []
        for slot, token_ids, _ in asks:
            # Every fed draft before the newest token was accepted. After a full run, one more token is unfed.
            start, end = min(self._num_fed[slot], len(token_ids) - 1), min(len(token_ids), self._max_positions)
            if start < end:
                # It draws even when no draft is wanted, since that is what counts these tokens for the penalties.
                catch_ups.append(Feed(slot, start, token_ids[start:end].tolist(), 1))
                self._num_fed[slot] = end + max(0, depths[slot] - 1)

        # Each pass takes its tokens from the one before on the device, so all are launched before any is read.
        passes = self._launch(catch_ups)
        for level in range(1, max(depths.values(), default=0)):
            deeper = [slot for slot in depths if depths[slot] > level]
            passes += self._launch([Feed(slot, ON_DEVICE, [ON_DEVICE], 1, is_committed=False) for slot in deeper])
        drafts: dict[int, list[int]] = {slot: [] for slot in depths}
        for feeds, pending in passes:
            for feed, run in zip(feeds, pending.runs(), strict=True):
                # A failed draw ends this request's drafts for good; its later passes yield nothing.
                drafts[feed.slot] += [token for token in run if token >= 0 and depths[feed.slot] > 0]
        return list(drafts.values())

    def end_step(self, plan: Plan) -> None:
        # Prompts are read after the target has read them, so that on a shared device the first token is not delayed.
        chunks = []
        for entry in plan.entries:
            join, end = self._joins[entry.slot], min(entry.start + entry.num_tokens, self._max_positions)
            if entry.start != DECODING and join.speculates and entry.start < end:
                chunks.append(Feed(entry.slot, entry.start, join.token_ids[entry.start : end], 0))
        self._launch(chunks)

    def _launch(self, feeds: list[Feed]) -> list[tuple[list[Feed], PendingPass]]:
        # A catch-up can have two rows where the plan budgeted one.
        limit = self.config.max_batch_rows
        if sum(len(feed.token_ids) for feed in feeds) > limit:
            return self._launch(feeds[: len(feeds) // 2]) + self._launch(feeds[len(feeds) // 2 :])
        if not feeds:
            return []
        return [(feeds, self._runner.launch(feeds, self.config.fits_graph([len(feed.token_ids) for feed in feeds])))]
