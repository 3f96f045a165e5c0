"""The owner's side of the watchdog, which is thereby watched in turn."""

from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ..engine.config.timeouts import ready_timeout_s
from ..engine.layout import WATCHDOG, Layout, Seat
from ..engine.supervision.findings import Finding
from ..engine.supervision.report import make_report
from .endpoint import EngineDown
from .fleet import place
from .probe import Probe, Process
from .watchdog import Alarm, Member, OutriderWatchdog, within

# Beyond the timeout: a call's own second, and the time to collect stacks.
_SLACK_S = 6.0
# So many in a row that never got to watch mean that none will.
_MOST_USELESS_WATCHDOGS = 5


class WatchdogHandle:
    def __init__(self, layout: Layout, timeout_s: float, on_loss: Callable[[Alarm], None]) -> None:
        self._layout, self._timeout_s, self._on_loss = layout, timeout_s, on_loss
        self._num_useless = 0
        self._hire()

    def _hire(self) -> None:
        self.actor = place(OutriderWatchdog, 0, self._layout, self._timeout_s, ready_timeout_s())
        self._process: Process | None = None

    def dismiss(self) -> None:
        ray.kill(self.actor)
        Probe().kill([self._process] if self._process else [])

    async def next_alarm(self, members: Mapping[Seat, Member], remote_probes: Mapping[str, Any]) -> Alarm:
        """No step depends on the watchdog, so one that is lost is replaced here, and the engine goes on."""
        while True:
            try:
                return await self._watch(members, remote_probes)
            except RayTaskError as error:
                kind, cause = "raised", f" ({error.cause!r})"
            except RayError:
                kind, cause = "died", ""
            except TimeoutError:
                kind, cause = "stalled", ""
            finding = Finding(kind, f"the watchdog {kind}{cause}", [Seat(WATCHDOG)])
            self._on_loss(Alarm(finding.culprits, make_report(self._layout, finding, {}, {})))
            self._num_useless += 1
            if self._num_useless > _MOST_USELESS_WATCHDOGS:
                raise EngineDown(f"no watchdog can be kept running: {finding.summary}")
            self.dismiss()
            self._hire()

    async def _watch(self, members: Mapping[Seat, Member], remote_probes: Mapping[str, Any]) -> Alarm:
        if self._process is None:
            self._process = await within(ready_timeout_s(), self.actor.introduce.remote())
        deadline_s = self._timeout_s + _SLACK_S
        await within(deadline_s, self.actor.begin.remote(members, remote_probes))
        while True:
            alarm = await within(deadline_s, self.actor.watch.remote())
            self._num_useless = 0
            if alarm:
                return alarm
