"""The supervisor's handle on the watchdog actor, which it replaces if it fails."""

from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ...engine.config.parallel import WATCHDOG, ActorId, ParallelLayout
from ...engine.config.timeouts import ready_timeout_s
from ...engine.supervision.findings import Finding
from ...engine.supervision.report import make_report
from ..client.endpoint import EngineDown
from .pool.bundles import create_actor
from .probe import Probe, Process
from .watchdog import Alarm, Member, OutriderWatchdog, answer_within, within

# Added to the timeout: a call's own second, and the time to collect stacks.
_SLACK_S = 6.0
# After this many in a row failed before their first poll, give up.
_MAX_USELESS_WATCHDOGS = 5


class WatchdogHandle:
    def __init__(self, timeout_s: float, on_loss: Callable[[Alarm], None]) -> None:
        self._timeout_s, self._on_loss = timeout_s, on_loss
        self._num_useless = 0
        self._create()

    def _create(self) -> None:
        self.actor = create_actor(OutriderWatchdog, 0, self._timeout_s, ready_timeout_s())
        self._process: Process | None = None

    def kill(self) -> None:
        ray.kill(self.actor)
        Probe().kill([self._process] if self._process else [])

    async def forget(self, dp_ranks: range) -> None:
        await answer_within(_SLACK_S, self.actor.forget.remote(dp_ranks))

    async def next_alarm(
        self,
        layout: ParallelLayout,
        dp_ranks: range,
        members: Mapping[ActorId, Member],
        remote_probes: Mapping[str, Any],
    ) -> Alarm:
        """No step depends on the watchdog, so one that is lost is replaced here, and the engine goes on."""
        while True:
            actor = self.actor
            try:
                return await self._watch(actor, layout, dp_ranks, members, remote_probes)
            except RayTaskError as error:
                kind, cause = "raised", f" ({error.cause!r})"
            except RayError:
                kind, cause = "died", ""
            except TimeoutError:
                kind, cause = "stalled", ""
            # Every group notices the loss, and the first replaces it.
            if actor is not self.actor:
                continue
            finding = Finding(kind, f"the watchdog {kind}{cause}", [ActorId(WATCHDOG)])
            self._on_loss(Alarm(finding.culprits, make_report(layout, finding, {}, {})))
            self._num_useless += 1
            if self._num_useless > _MAX_USELESS_WATCHDOGS:
                raise EngineDown(f"no watchdog can be kept running: {finding.summary}")
            self.kill()
            self._create()

    async def _watch(
        self,
        actor: Any,
        layout: ParallelLayout,
        dp_ranks: range,
        members: Mapping[ActorId, Member],
        remote_probes: Mapping[str, Any],
    ) -> Alarm:
        if self._process is None:
            process = await within(ready_timeout_s(), actor.identify.remote())
            if actor is self.actor:
                self._process = process
        deadline_s = self._timeout_s + _SLACK_S
        await within(deadline_s, actor.begin.remote(layout, dp_ranks, members, remote_probes))
        while True:
            alarm = await within(deadline_s, actor.watch.remote(dp_ranks))
            self._num_useless = 0
            if alarm:
                return alarm
