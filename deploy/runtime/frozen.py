"""Kills those of Serve's actors that no longer answer, so that they are replaced at once.

Serve itself gives a replica three health checks and then a graceful stop, two minutes in all, and nothing watches its
controller.
"""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray

from ..api.server.connections import guard_proxy
from .serve_run import serve_client

logger = logging.getLogger("ray.serve")

INGRESS = "Ingress"
_NAMESPACE = "serve"
_TICK_S = 1.0
# The others get longer: a new model replica loads every weight again, and no request waits for the controller.
_SLOW_FACTOR = 2


@dataclass
class _Watched:
    name: str
    actor: Any
    limit_s: float
    process: psutil.Process | None = None  # if it is on this node
    call: Any = None
    silent_s: float = 0.0


class FrozenActors:
    """It counts its own ticks, and none while the GCS is silent. So a stall of the whole machine kills no actor."""

    def __init__(self, application: str, limit_s: float) -> None:
        self._application, self._limit_s = application, limit_s
        controller = serve_client()._controller
        self._controller = _Watched("Serve's controller", controller, _SLOW_FACTOR * limit_s)
        self._watched: dict[str, _Watched] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="frozen-actors", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_S):
            # An actor can go between two calls, and the controller may be restarting.
            with suppress(ray.exceptions.RayError, ValueError):
                ray.nodes()
                if answer := self._poll(self._controller, "get_serve_instance_details"):
                    self._follow(ray.get(answer))
                for each in self._watched.values():
                    self._poll(each, "check_health")

    def _poll(self, watched: _Watched, method: str) -> Any:
        """The last call, if it has finished. An error also counts: it shows life, or a death that Serve sees itself."""
        if watched.call is None or ray.wait([watched.call], timeout=0)[0]:
            ended, watched.call, watched.silent_s = watched.call, getattr(watched.actor, method).remote(), 0.0
            return ended
        watched.silent_s += _TICK_S
        if watched.silent_s >= watched.limit_s:
            logger.error("%s has not answered for %g s, and is replaced.", watched.name, watched.limit_s)
            watched.silent_s = 0.0
            ray.kill(watched.actor, no_restart=watched is not self._controller)
            # Ray first asks it to exit, and waits.
            with suppress(psutil.Error):
                if watched.process:
                    watched.process.kill()
        return None

    def _follow(self, details: dict[str, Any]) -> None:
        deployments = details["applications"].get(self._application, {}).get("deployments", {})
        wanted = {
            replica["actor_name"]: (f"Replica {replica['replica_id']} of {name}", name == INGRESS, replica)
            for name, deployment in deployments.items()
            for replica in deployment["replicas"]
            if replica["state"] == "RUNNING"
        }
        for proxy in details["proxies"].values():
            if proxy["status"] in ("HEALTHY", "DRAINING"):
                wanted[proxy["actor_id"]] = (f"Serve's proxy on {proxy['node_ip']}", True, proxy)
        self._watched = {key: each for key, each in self._watched.items() if key in wanted}
        for key in wanted.keys() - self._watched.keys():
            name, carries_requests, place = wanted[key]
            actor = ray.get_actor(place["actor_name"], _NAMESPACE)
            watched = self._watched[key] = _Watched(
                name, actor, self._limit_s * (1 if carries_requests else _SLOW_FACTOR)
            )
            if "replica_id" not in place:
                actor.__ray_call__.remote(guard_proxy)
            elif place["node_id"] == ray.get_runtime_context().get_node_id():
                with suppress(psutil.Error):
                    watched.process = psutil.Process(place["pid"])

    def stop(self, timeout_s: float) -> bool:
        """Whether its last call to Ray has ended."""
        self._stopped.set()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()
