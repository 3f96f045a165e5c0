"""Notices that this process's Ray is gone. The actors would keep running, but none could be replaced."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil
import ray

from ...engine.config.options import Options, WatchdogOptions
from .reaper import RAYLET_DIED, first_raylet, is_alive

# For the ingress to notice the same, and to end its streams, before the command ends.
NOTICE_S = 4.0
_TICK_S = 0.25
_GCS_PERIOD_S = 1.0
_MIN_SILENCE_S = 15.0


def silence_limit_s(options: Options) -> float:
    """Half the watchdog's timeout, which leaves the other half to start a replacement."""
    return max(_MIN_SILENCE_S, (options.watchdog_config or WatchdogOptions()).timeout / 2)


def find_raylet() -> psutil.Process | None:
    """A worker's parent, or a child of the process that started Ray."""
    own = psutil.Process()
    return first_raylet((*own.parents(), *own.children()))


class RayWatch:
    """Calls `on_loss` once, on a thread, with the cause.

    It counts its own ticks, so a paused machine does not trigger it.
    """

    def __init__(self, limit_s: float, is_local: bool, on_loss: Callable[[str], None]) -> None:
        """`is_local` says that a command started this Ray. On a cluster, a new head may bring the GCS back."""
        rays_limit_s = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60))  # noqa: SIM112
        self._limit_s, self._gcs_limit_s = limit_s, limit_s if is_local else max(limit_s, rays_limit_s)
        self._raylet, self._node_id = find_raylet(), ray.get_runtime_context().get_node_id()
        self._gcs_silent_s, self._suspended_s, self._is_node_dead = 0.0, 0.0, False
        self._stopped = threading.Event()
        self._asking = threading.Thread(target=self._ask_gcs, name="ask-gcs", daemon=True)
        self._asking.start()
        threading.Thread(target=self._watch, args=(on_loss,), name="watch-ray", daemon=True).start()

    def _ask_gcs(self) -> None:
        while not self._stopped.wait(_GCS_PERIOD_S):
            with suppress(Exception):  # whatever the error, it is no answer
                self._is_node_dead = any(node["NodeID"] == self._node_id and not node["Alive"] for node in ray.nodes())
                self._gcs_silent_s = 0.0

    def _watch(self, on_loss: Callable[[str], None]) -> None:
        while not self._stopped.wait(_TICK_S):
            if cause := self._tick():
                return on_loss(cause)

    def _tick(self) -> str | None:
        self._gcs_silent_s += _TICK_S
        if self._raylet:
            if not is_alive(self._raylet):
                return RAYLET_DIED
            with suppress(psutil.Error):
                is_suspended = self._raylet.status() == psutil.STATUS_STOPPED
                self._suspended_s = self._suspended_s + _TICK_S if is_suspended else 0.0
        if self._suspended_s > self._limit_s:
            return f"Ray's raylet has been suspended for {self._limit_s:g} s"
        if self._gcs_silent_s > self._gcs_limit_s:
            return f"Ray's GCS has not answered for {self._gcs_limit_s:g} s"
        return "Ray has given this node up for dead" if self._is_node_dead else None

    def stop(self, timeout_s: float) -> bool:
        """Whether its last call to Ray has ended."""
        self._stopped.set()
        self._asking.join(timeout_s)
        return not self._asking.is_alive()
