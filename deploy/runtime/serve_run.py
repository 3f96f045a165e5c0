"""Ends the `serve run` command that started this Ray after a failure, since it never checks its application again."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import psutil
import ray
from ray import serve

from ...models.errors import StartupError
from ..api.server.listener import HttpAddress
from .ray_watch import NOTICE_S, find_raylet
from .reaper import kill_command, start_reaper

logger = logging.getLogger("ray.serve")

# For Ray to forward a line of the log to the command.
_LOG_DELAY_S = 2.0
_WILDCARDS = {"0.0.0.0", "::"}


def serve_client() -> Any:
    """Serve has no public way to its HTTP options or its controller."""
    return serve.context._get_global_client()


def proxy_url() -> str:
    """Where Serve's proxy answers for this replica's application."""
    http = serve_client().http_config
    application = serve_client().get_serve_details()["applications"][serve.get_replica_context().app_name]
    origin = HttpAddress(http.host or "", http.port).url(bool(http.ssl_certfile))
    return origin + (application["route_prefix"] or "").rstrip("/")


def has_replicas(deployment: str = "") -> bool:
    """Of that name, or of any. While Serve builds an update, its status lists no deployment."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True) if ray.is_initialized() else []
    return any(each["name"].startswith("SERVE_REPLICA::") and f"{deployment}#" in each["name"] for each in actors)


def find_command() -> psutil.Process | None:
    """None on a cluster, whose nodes `ray start` runs."""
    with suppress(psutil.Error):
        if (raylet := find_raylet()) and (parent := raylet.parent()):
            for program, verb in pairwise(parent.cmdline()):
                is_serve = os.path.basename(program) in ("serve", "outrider.deploy.runtime.quiet")
                if verb == "run" and (is_serve or "ray.serve.scripts" in program):
                    return parent
    return None


def end_after_failed_start(cause: str) -> None:
    """Unless it has another application to serve."""
    if (command := find_command()) and len(serve.status().applications) <= 1:
        logger.critical("Outrider did not start: %s", cause)
        start_reaper(command.pid)
        time.sleep(_LOG_DELAY_S)
        kill_command(command, cause)


def end_without_ray(command: psutil.Process, cause: str) -> None:
    time.sleep(NOTICE_S)
    kill_command(command, f"{cause}. Start the server again.")


def _is_of_this_ray(process: psutil.Process) -> bool:
    session = ray.get_runtime_context().get_session_name()
    return any(each.name() == "raylet" and session in " ".join(each.cmdline()) for each in process.parents())


def _check_port() -> None:
    """Serve's proxy sets SO_REUSEPORT, so two servers would each get half of the connections. The later one yields."""
    port = serve_client().http_config.port
    ours, others = list[tuple[float, str, int]](), list[tuple[float, str, int]]()
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
            with suppress(psutil.Error):
                process = psutil.Process(each.pid)
                (ours if _is_of_this_ray(process) else others).append((process.create_time(), each.laddr.ip, each.pid))
    for since, host, _ in ours:
        for other_since, other_host, pid in others:
            if other_since <= since and (host == other_host or _WILDCARDS & {host, other_host}):
                raise StartupError(
                    f"cannot listen on {host}:{port} (process {pid} already does). Choose another http_options.port."
                )


@contextmanager
def building() -> Iterator[None]:
    """Around the builder of an application. A bad update leaves the running version as it is."""
    is_for_config_file = ray.is_initialized() and ray.get_runtime_context().get_task_id() is not None
    try:
        if is_for_config_file:
            _check_port()
        yield
    except StartupError as error:
        if is_for_config_file and not has_replicas():
            end_after_failed_start(str(error))
        raise
