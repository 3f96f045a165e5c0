"""Chooses the drafts that give the most tokens a second. It is arithmetic on estimates, with no clock or device."""

from typing import Any, NamedTuple

import numpy as np

from ..config.resolved import EngineConfig
from ..messages import Sizes
from .costs import Shape, StepCosts

# The share of the time that may go to finding out whether drafts would pay again.
_PROBING_SHARE = 0.004
_FIRST_CREDIT_STEPS = 2
# The credit of many requests must not be spent on one short answer: this is the share of its own time.
_OWN_PROBING_SHARE = 0.02
# Reading a prompt is paid in advance, so the gain that is to repay it is marked down by the estimates' error.
_GAIN_DOUBT = 0.05
# A wish can cross a plan on its way, so a probe that is to be sure of one step lasts for two.
_PROBE_STEPS = 2
# While drafts gain less than this, a few steps in each period go without, to keep their price known.
_CLEAR_GAIN, _REST_PERIOD, _REST_STEPS = 1.3, 160, range(24, 27)
_PASS_LIMITS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64])
_LOOKUP_HALF_LIFE = 16
# On a CPU the choice takes its time from the target, so one for no drafts stands for a while.
_IDLE_STEPS = {"cpu": 8, "cuda": 0}


class Load(NamedTuple):
    """A group's requests, as if all were decoding. A prompt is computed once, so its rows must not sway the choice."""

    num_requests: int
    context: int
    busier: Sizes | None = None  # a group with more requests, whose steps are ours too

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


class Backlog(NamedTuple):
    """For a draft model, by request."""

    unread: np.ndarray  # tokens that it must read before it can draft
    to_come: np.ndarray  # a guess at the output that is left


class Policy:
    def __init__(self, config: EngineConfig, costs: StepCosts) -> None:
        self._config, self._costs = config, costs
        self._credit_s = _FIRST_CREDIT_STEPS * float(costs.step_s(Shape(1, 0, 0, 1, 0, False)))
        self._probe_steps_left = self._num_steps = 0
        self._probed: int | None = None  # the slot whose reading the credit has paid for
        self._lookup_gains = np.zeros(config.depth)
        self._idle_until, self._idle_credit_s = 0, 0.0

    def note_step(self) -> None:
        self._num_steps += 1
        self._credit_s += self._idle_credit_s * self.is_idle

    @property
    def is_idle(self) -> bool:
        """Whether the last choice was for no neural drafts, and still stands."""
        return self._num_steps < self._idle_until

    def forget(self, slot: int) -> None:
        self._idle_until = 0
        if self._probed == slot:
            self._probed = None

    def _rests(self, gain: float) -> bool:
        return gain < _CLEAR_GAIN and self._num_steps % _REST_PERIOD in _REST_STEPS

    def _step_s(self, load: Load, num_drafts: Any = 0, passes: Any = 0, drafting: Any = 0, waits: bool = False) -> Any:
        rows = load.num_requests + num_drafts
        if load.busier:
            rows, passes = np.maximum(rows, load.busier.rows), np.maximum(passes, load.busier.head_passes)
            drafting = np.maximum(drafting, load.busier.drafting_rows)
        return self._costs.step_s(Shape(rows, passes, drafting, load.num_requests, load.context, waits))

    def _best_neural(self, load: Load, chances: np.ndarray) -> Choice:
        """The best step that has any drafts: under each limit on the passes, the likeliest drafts first."""
        flat, depth = chances.ravel(), chances.shape[1]
        order = _likeliest_first(flat)
        owners, places = np.divmod(order, depth)
        is_taken = places < _PASS_LIMITS[: np.searchsorted(_PASS_LIMITS, depth) + 1, None]
        passes = np.maximum.accumulate((places + 1) * is_taken, 1)
        steps_s = self._step_s(load, is_taken.cumsum(1), passes, (places == 0).cumsum(), self._config.draft is not None)
        tokens = load.tokens + (flat[order] * is_taken).cumsum(1)
        limit, last = np.unravel_index((tokens / steps_s).argmax(), tokens.shape)
        depths = np.bincount(owners[: last + 1][is_taken[limit, : last + 1]], minlength=len(chances))
        return Choice(depths, tokens[limit, last], steps_s[limit, last])

    def neural_depths(
        self, load: Load, slots: np.ndarray, chances: np.ndarray, backlog: Backlog
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many drafts each request should get, and whether a draft model should catch up on it."""
        plain = Choice(np.zeros(len(slots), int), load.tokens, float(self._step_s(load)))
        if not chances.any():
            return plain.depths, plain.depths > 0
        ideal = best = self._best_neural(load, chances)
        is_behind = backlog.unread > 0
        saved_s = backlog.to_come * (1 / plain.rate - (1 + _GAIN_DOUBT * is_behind) / ideal.rate)
        # They would be read together.
        token_s = self._costs.reading_s(total := max(1, backlog.unread.sum())) / total
        reads = (ideal.depths > 0) & (saved_s > token_s * backlog.unread)
        if is_behind.any():
            ready = chances * ~is_behind[:, None]
            best = self._best_neural(load, ready) if ready.any() else plain
        if best.rate > plain.rate or (reads & is_behind).any():
            self._credit_s, self._probed = 0.0, None
            # Those that are being read get their rows now, so as to draft as soon as they can.
            depths = ideal.depths * reads if (reads & is_behind).any() else best.depths
            return plain.depths if self._rests(ideal.rate / plain.rate) else depths, reads
        self._credit_s += _PROBING_SHARE * plain.step_s
        if best is not plain:
            self._probed = None
            if self._may_probe(best, plain):
                return best.depths, reads
        elif self._probed not in slots:
            reading_s = np.where(chances[:, 0] > 0, self._costs.reading_s(backlog.unread), np.inf)
            most_s = np.minimum(self._credit_s, _OWN_PROBING_SHARE * plain.step_s * backlog.to_come)
            if (is_cheap := reading_s + _probing_s(ideal, plain) <= most_s).any():
                nearest = np.where(is_cheap, backlog.unread, np.inf).argmin()
                self._credit_s, self._probed = self._credit_s - reading_s[nearest], slots[nearest]
        reads |= slots == self._probed
        if not reads.any():
            self._idle_until = self._num_steps + _IDLE_STEPS[self._config.device]
            self._idle_credit_s = _PROBING_SHARE * plain.step_s
        return plain.depths, reads

    def _may_probe(self, probe: Choice, plain: Choice) -> bool:
        if not self._probe_steps_left and self._credit_s >= (price_s := _probing_s(probe, plain)):
            self._credit_s, self._probe_steps_left = self._credit_s - price_s, _PROBE_STEPS
        is_probing = self._probe_steps_left > 0
        self._probe_steps_left -= is_probing
        return is_probing

    def lookup_counts(self, load: Load, chances: np.ndarray, neural: np.ndarray) -> np.ndarray:
        """How much of each proposal to verify. One that is used takes the place of the request's `neural` drafts."""
        neural_counts, neural_tokens = (neural > 0).sum(1), neural.sum(1)
        passes = (neural_counts.max(), np.count_nonzero(neural_counts))
        is_likelier = chances.sum(1) >= neural_tokens
        others = ~is_likelier | (chances[:, 0] == 0)
        flat = (chances * is_likelier[:, None]).ravel()
        order = _likeliest_first(flat)
        tokens = load.tokens + neural_tokens[others].sum() + np.append(0, flat[order].cumsum())
        # Ranks that share experts pad to the rows that were planned, so the spare ones are paid for already.
        is_padded = self._config.layout.spreads_experts
        rows = neural_counts[others].sum() + np.arange(len(tokens)) * (not is_padded)
        last = (tokens / self._step_s(load, rows, *passes, True)).argmax()
        counts = np.bincount(order[:last] // chances.shape[1], minlength=len(chances))

        # What each limit on the depth would have gained.
        cut = np.minimum(counts[:, None], limits := np.arange(1, self._config.depth + 1))
        expected = np.take_along_axis(np.pad(chances.cumsum(1), ((0, 0), (1, 0))), cut, 1)
        is_used = expected >= np.maximum(neural_tokens, np.finfo(float).tiny)[:, None]
        spent = (
            np.maximum(limits, neural_counts[:, None]) if is_padded else np.where(is_used, cut, neural_counts[:, None])
        )
        tokens = load.tokens + np.where(is_used, expected, neural_tokens[:, None]).sum(0)
        waits = self._config.draft is not None and passes[0] > 0
        without = (load.tokens + neural_tokens.sum()) / self._step_s(load, neural_counts.sum(), *passes, waits)
        gains = tokens / self._step_s(load, spent.sum(0), *passes, True) / without - 1
        self._lookup_gains += (gains - self._lookup_gains) * (1 - 0.5 ** (1 / _LOOKUP_HALF_LIFE))
        return counts * is_used[:, -1]

    def lookup_depth(self, load: Load) -> int:
        """The most to plan for each request. A plan that is too large for a graph would be launched slowly."""
        gains = self._lookup_gains
        if self._config.graph_sizes:
            gains = gains[: max(1, self._config.graph_sizes[-1] // load.num_requests - 1)]
        if gains.max() < -_PROBING_SHARE or self._rests(1 + gains.max()):
            return 0
        return 1 + int(np.flatnonzero(gains >= gains.max() - _PROBING_SHARE)[-1])


def _likeliest_first(chances: np.ndarray) -> np.ndarray:
    """The sort is stable, so a request's drafts stay in order."""
    return np.argsort(-chances, kind="stable")[: np.count_nonzero(chances)]


def _probing_s(probe: Choice, plain: Choice) -> float:
    return _PROBE_STEPS * max(0.0, probe.step_s - probe.tokens / plain.rate)
