"""The adaptive policy: picks the depths that give the most tokens a second. It has no clock or device."""

from typing import Any, NamedTuple

import numpy as np

from ...config.engine_config import EngineConfig
from ...messages import BatchSizes
from .cost_model import CostModel, StepShape

# The share of time that may go to probing whether drafts would pay again.
_PROBING_SHARE = 0.004
_FIRST_CREDIT_STEPS = 2
# A probe may also take at most this share of one request's own remaining time.
_OWN_PROBING_SHARE = 0.02
# A draft model's prefill is paid up front, so the expected gain is discounted by the estimates' error.
_GAIN_MARGIN = 0.05
# A depth update can arrive one step late, so a probe lasts for two.
_PROBE_STEPS = 2
# In plain steps. One more row can start another wave of GEMM tiles, and the cost model may have missed that.
_MIN_PROBE_COST = 0.1
# While the speed-up is below this, a few steps in each period run without drafts, to keep the plain cost known.
_CLEAR_GAIN, _SKIP_PERIOD, _SKIP_STEPS = 1.3, 160, range(24, 27)
_PASS_LIMITS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64])
_LOOKUP_HALF_LIFE = 16
_CUT_DECAY = 0.5 ** (1 / 32)
# On a CPU the policy competes with the target for cores, so a decision not to draft holds for this many steps.
_IDLE_STEPS = {"cpu": 8, "cuda": 0}


class DecodeLoad(NamedTuple):
    """A DP group's load, as if all its requests were decoding. Prefill is paid once, so it must not sway the depth."""

    num_requests: int
    context: int
    busier: BatchSizes | None = None  # a DP group with more requests, which steps with this one

    @property
    def tokens(self) -> int:
        return self.busier.num_requests if self.busier else self.num_requests


class Choice(NamedTuple):
    depths: np.ndarray
    tokens: float
    step_s: float

    @property
    def rate(self) -> float:
        return self.tokens / self.step_s


class DraftWork(NamedTuple):
    """The draft passes of a step. Each field may be an array."""

    passes: Any
    num_requests: Any
    context: Any  # their cached tokens


_NO_WORK = DraftWork(0, 0, 0)


class DraftModelLag(NamedTuple):
    """A draft model's lag, by request."""

    lag: np.ndarray  # tokens that it must process before it can draft
    remaining: np.ndarray  # the estimated output that is left


class Policy:
    def __init__(self, config: EngineConfig, costs: CostModel) -> None:
        self._config, self._costs = config, costs
        self._credit_s = _FIRST_CREDIT_STEPS * float(costs.step_s(StepShape.plain(num_requests=1, context=0)))
        self._probe_steps_left = self._num_steps = 0
        self._probed: int | None = None  # the request whose catch-up the probing credit paid for
        self._lookup_gains = np.zeros(config.num_speculative_tokens)
        self._lookup_requests = 1.0  # the load at which those were found
        self._drafts_per_pass = config.head.spec.drafts_per_pass if config.head else 1
        self._cut_sums = np.zeros(4)  # recent tokens and seconds with a cut, and without
        self._idle_until = self._credited_steps = 0
        self._is_probing = self._looks_up = False

    def note_step(self) -> None:
        self._num_steps += 1

    @property
    def is_outdated(self) -> bool:
        """Whether a probe, the steps without drafts, or lookups that no longer pay call for a new decision."""
        is_skipping = _SKIP_STEPS.start <= self._num_steps % _SKIP_PERIOD <= _SKIP_STEPS.stop
        return self._is_probing or is_skipping or (self._looks_up and self._lookup_gains.max() < -_PROBING_SHARE)

    @property
    def is_idle(self) -> bool:
        """Whether the last decision was for no neural drafts, and still holds."""
        return self._num_steps < self._idle_until

    def forget(self, request_index: int) -> None:
        self._idle_until = 0
        if self._probed == request_index:
            self._probed = None

    def _skips_drafts(self, gain: float) -> bool:
        return gain < _CLEAR_GAIN and self._num_steps % _SKIP_PERIOD in _SKIP_STEPS

    def _step_s(
        self,
        load: DecodeLoad,
        num_drafts: Any = 0,
        work: DraftWork = _NO_WORK,
        waits: bool = False,
        cuts: bool = False,
        looks_up: bool = False,
    ) -> Any:
        rows, (passes, drafting, context) = load.num_requests + num_drafts, work
        if load.busier:
            rows = np.maximum(rows, max(load.busier.decode_rows, load.busier.num_requests))
            passes = np.maximum(passes, load.busier.head_passes)
            drafting = np.maximum(drafting, load.busier.drafting_rows)
        return self._costs.step_s(
            StepShape(rows, passes, drafting, context, load.context, waits, cuts, looks_up * load.num_requests)
        )

    def _passes(self, depth: Any) -> Any:
        return self._config.head.spec.num_passes(depth) if self._config.head else depth

    def _work_for(self, depths: np.ndarray, contexts: np.ndarray) -> DraftWork:
        return DraftWork(self._passes(depths.max()), np.count_nonzero(depths), contexts[depths > 0].sum())

    def _worth_reading(self, accept_probs: np.ndarray, contexts: np.ndarray, plain: Choice) -> np.ndarray:
        """Leaves out the requests whose drafts would not even pay for the drafter's read of their context."""
        pays = accept_probs[:, : self._drafts_per_pass].sum(1) > plain.rate * self._costs.pass_context_s(contexts)
        # If none pays, probes still need drafts.
        return accept_probs * pays[:, None] if pays.any() else accept_probs

    def _best_neural(self, load: DecodeLoad, accept_probs: np.ndarray, contexts: np.ndarray) -> Choice:
        """The fastest step that has any drafts. For each limit on the passes, it takes the likeliest drafts first."""
        flat, depth = accept_probs.ravel(), accept_probs.shape[1]
        order = _likeliest_first(flat)
        owners, positions = np.divmod(order, depth)
        pass_limits = _PASS_LIMITS[: np.searchsorted(_PASS_LIMITS, self._passes(depth)) + 1, None]
        is_taken, is_first = positions < pass_limits * self._drafts_per_pass, positions == 0
        is_taken &= is_taken.cumsum(1) <= self._config.max_draft_rows(load.num_requests)
        passes = self._passes(np.maximum.accumulate((positions + 1) * is_taken, 1))
        work = DraftWork(passes, is_first.cumsum(), (contexts[owners] * is_first).cumsum())
        steps_s = self._step_s(load, is_taken.cumsum(1), work, self._config.draft is not None)
        tokens = load.tokens + (flat[order] * is_taken).cumsum(1)
        limit, last = np.unravel_index((tokens / steps_s).argmax(), tokens.shape)
        depths = np.bincount(owners[: last + 1][is_taken[limit, : last + 1]], minlength=len(accept_probs))
        return Choice(depths, tokens[limit, last], steps_s[limit, last])

    def best_cut(self, load: DecodeLoad, accept_probs: np.ndarray, contexts: np.ndarray) -> Choice:
        """How much to verify of blocks that are already drafted. Any step drafts about as many blocks again."""
        flat = accept_probs.ravel()
        order = _likeliest_first(flat)[: max(0, self._config.max_draft_rows(load.num_requests))]
        tokens = load.tokens + np.append(0, flat[order].cumsum())
        work = DraftWork(1, len(contexts), contexts.sum())
        steps_s = self._step_s(load, np.arange(len(tokens)), work, waits=True, cuts=True)
        last = (tokens / steps_s).argmax()
        depths = np.bincount(order[:last] // accept_probs.shape[1], minlength=len(accept_probs))
        return Choice(depths, tokens[last], steps_s[last])

    def note_blocks(
        self, load: DecodeLoad, accept_probs: np.ndarray, contexts: np.ndarray, depths: np.ndarray, waits: bool
    ) -> None:
        """Tracks what a cut gains over `depths`, which were chosen before the blocks were drafted.

        `waits` says whether steps wait for the draft role anyway.
        """
        tokens = load.tokens + accept_probs[np.arange(accept_probs.shape[1]) < depths[:, None]].sum()
        step_s = self._step_s(load, depths.sum(), DraftWork(1, len(contexts), contexts.sum()), waits)
        cut = self.best_cut(load, accept_probs, contexts)
        self._cut_sums = _CUT_DECAY * self._cut_sums + (cut.tokens, cut.step_s, tokens, step_s)

    @property
    def cut_gain(self) -> float:
        """The speed of steps that wait to cut their blocks, over that of steps that do not."""
        cut_tokens, cut_s, tokens, step_s = self._cut_sums
        return float(cut_tokens * step_s / (cut_s * tokens)) if tokens else 1.0

    def neural_depths(
        self,
        load: DecodeLoad,
        request_indices: np.ndarray,
        accept_probs: np.ndarray,
        contexts: np.ndarray,
        lag_info: DraftModelLag,
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many drafts each request should get, and whether a draft model should catch up on it."""
        plain = Choice(np.zeros(len(request_indices), int), load.tokens, float(self._step_s(load)))
        num_steps, self._credited_steps = max(1, self._num_steps - self._credited_steps), self._num_steps
        self._is_probing = False
        if not accept_probs.any() or self._config.max_draft_rows(load.num_requests) < 1:
            return plain.depths, plain.depths > 0
        accept_probs = self._worth_reading(accept_probs, contexts, plain)
        ideal = self._best_neural(load, accept_probs, contexts)
        ideal = best = ideal._replace(tokens=ideal.tokens * max(1.0, self.cut_gain))
        is_behind = lag_info.lag > 0
        saved_s = lag_info.remaining * (1 / plain.rate - (1 + _GAIN_MARGIN * is_behind) / ideal.rate)
        # Requests catch up in one batch, so they share its cost.
        token_s = self._costs.catch_up_s(total := max(1, lag_info.lag.sum())) / total
        catches_up = (ideal.depths > 0) & (saved_s > token_s * lag_info.lag)
        if is_behind.any():
            ready = accept_probs * ~is_behind[:, None]
            best = self._best_neural(load, ready, contexts) if ready.any() else plain
        if best.rate > plain.rate or (catches_up & is_behind).any():
            self._credit_s, self._probed = 0.0, None
            # Requests that are catching up get their depth now, so that they draft as soon as they can.
            depths = ideal.depths * catches_up if (catches_up & is_behind).any() else best.depths
            return plain.depths if self._skips_drafts(ideal.rate / plain.rate) else depths, catches_up
        self._credit_s += _PROBING_SHARE * plain.step_s * num_steps
        if best is not plain:
            self._probed = None
            if self._may_probe(best, plain):
                return best.depths, catches_up
        elif self._probed not in request_indices:
            catch_up_s = np.where(accept_probs[:, 0] > 0, self._costs.catch_up_s(lag_info.lag), np.inf)
            max_s = np.minimum(self._credit_s, _OWN_PROBING_SHARE * plain.step_s * lag_info.remaining)
            if (is_cheap := catch_up_s + _probing_s(ideal, plain) <= max_s).any():
                nearest = np.where(is_cheap, lag_info.lag, np.inf).argmin()
                self._credit_s, self._probed = self._credit_s - catch_up_s[nearest], request_indices[nearest]
        catches_up |= request_indices == self._probed
        if not catches_up.any():
            self._idle_until = self._num_steps + _IDLE_STEPS[self._config.device]
        return plain.depths, catches_up

    def _may_probe(self, probe: Choice, plain: Choice) -> bool:
        if not self._probe_steps_left and self._credit_s >= (price_s := _probing_s(probe, plain)):
            self._credit_s, self._probe_steps_left = self._credit_s - price_s, _PROBE_STEPS
        if not self._probe_steps_left:
            return False
        self._probe_steps_left, self._is_probing = self._probe_steps_left - 1, True
        return True

    def lookup_counts(
        self, load: DecodeLoad, accept_probs: np.ndarray, neural: np.ndarray, contexts: np.ndarray
    ) -> np.ndarray:
        """How much of each proposal to verify. A proposal that is used replaces the request's `neural` drafts."""
        neural_counts, neural_tokens = (neural > 0).sum(1), neural.sum(1)
        work = self._work_for(neural_counts, contexts)
        is_likelier = accept_probs.sum(1) >= neural_tokens
        others = ~is_likelier | (accept_probs[:, 0] == 0)
        flat = (accept_probs * is_likelier[:, None]).ravel()
        order = _likeliest_first(flat)
        tokens = load.tokens + neural_tokens[others].sum() + np.append(0, flat[order].cumsum())
        is_padded = self._config.pads_to_planned_rows
        lookup_rows = np.zeros(len(tokens), int) if is_padded else np.arange(len(tokens))
        rows = neural_counts[others].sum() + lookup_rows
        last = (tokens / self._step_s(load, rows, work, waits=True, looks_up=True)).argmax()
        counts = np.bincount(order[:last] // accept_probs.shape[1], minlength=len(accept_probs))

        # Track the gain that each depth limit would have given, for `lookup_depth`.
        cut = np.minimum(counts[:, None], limits := np.arange(1, self._config.num_speculative_tokens + 1))
        expected = np.take_along_axis(np.pad(accept_probs.cumsum(1), ((0, 0), (1, 0))), cut, 1)
        is_used = expected >= np.maximum(neural_tokens, np.finfo(float).tiny)[:, None]
        spent = (
            np.maximum(limits, neural_counts[:, None]) if is_padded else np.where(is_used, cut, neural_counts[:, None])
        )
        tokens = load.tokens + np.where(is_used, expected, neural_tokens[:, None]).sum(0)
        waits = self._config.draft is not None and work.passes > 0
        without = (load.tokens + neural_tokens.sum()) / self._step_s(load, neural_counts.sum(), work, waits)
        gains = tokens / self._step_s(load, spent.sum(0), work, waits=True, looks_up=True) / without - 1
        share = 1 - 0.5 ** (1 / _LOOKUP_HALF_LIFE)
        # What lookups gained for a few requests says nothing of many.
        if load.num_requests > 4 * self._lookup_requests:
            share, self._lookup_requests = 1, load.num_requests
        self._lookup_gains += (gains - self._lookup_gains) * share
        self._lookup_requests += (load.num_requests - self._lookup_requests) * share
        return counts * is_used[:, -1]

    def lookup_depth(self, load: DecodeLoad) -> int:
        """The depth to reserve for each request's lookup."""
        gains = self._lookup_gains[: max(1, self._config.max_draft_rows(load.num_requests) // load.num_requests)]
        self._looks_up = gains.max() >= -_PROBING_SHARE and not self._skips_drafts(1 + gains.max())
        if not self._looks_up:
            return 0
        return 1 + int(np.flatnonzero(gains >= gains.max() - _PROBING_SHARE)[-1])


def _likeliest_first(accept_probs: np.ndarray) -> np.ndarray:
    """The sort is stable, so a request's drafts stay in order."""
    return np.argsort(-accept_probs, kind="stable")[: np.count_nonzero(accept_probs)]


def _probing_s(probe: Choice, plain: Choice) -> float:
    return _PROBE_STEPS * max(_MIN_PROBE_COST * plain.step_s, probe.step_s - probe.tokens / plain.rate)
