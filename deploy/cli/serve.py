"""`outrider serve MODEL`: the Serve application, on a Ray of its own on this machine."""

import logging
import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Literal, NoReturn

from ...engine.config.options import Options, parse_options
from ...engine.logs import configure_logs
from ...models.errors import StartupError, TransientStartupError
from ..api.server.listener import HttpAddress, ReservedPort
from ..api.server.settings import ListenSettings
from ..loopback import loopback_environment
from ..runtime.announcement import announcement
from ..runtime.exposure import exposure_warning
from ..runtime.quiet import quieten_ray
from ..runtime.reaper import start_reaper

logger = logging.getLogger("outrider")

_APPLICATION = "outrider"
# Beyond the drain's own time, for an ingress that does not answer.
_DRAIN_SLACK_S = 2.0
_ANSWER_TIMEOUT_S = 10.0
_EXIT_S = 0.5
_POLL_S = 0.2


class _Terminated(BaseException):
    pass


def serve_here(given: dict[str, Any]) -> None:
    # Paths become absolute here, before the home folder changes.
    listen = ListenSettings.parse({name: given.pop(name) for name in ListenSettings.model_fields if name in given})
    options = parse_options(given)
    port = ReservedPort(HttpAddress(listen.host, listen.port))
    if warning := exposure_warning(listen.host, options):
        print(f"outrider: warning: {warning}", file=sys.stderr)
    os.environ.update(loopback_environment(os.environ))
    quieten_ray(keeps_notices=options.log_level == "debug")
    configure_logs(options)
    logger.info("Checking the files of %s.", options.model)
    # Downloads show their progress here, and most mistakes end here, before Ray starts.
    options.device = _resolve_device(options)
    _serve(options, port, listen)
    # The interpreter would take seconds more to unload torch.
    _exit_now()


def _resolve_device(options: Options) -> Literal["cuda", "cpu"]:
    from ...engine.startup.resolve import resolve
    from ..runtime.starting import retry_delays_s

    delays_s = retry_delays_s()
    while True:
        try:
            return "cuda" if resolve(options).device == "cuda" else "cpu"
        except TransientStartupError as error:
            print(f"outrider: {error} Trying again in {(delay_s := next(delays_s)):g} s.", file=sys.stderr)
        time.sleep(delay_s)


def _serve(options: Options, port: ReservedPort, listen: ListenSettings) -> None:
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from ..model import drain_time_s, stop_time_s
    from ..runtime.frozen import FrozenActors
    from ..runtime.ray_watch import RayWatch, silence_limit_s

    address, has_serve = port.address, False
    watches: list[RayWatch | FrozenActors] = []
    try:
        logger.info("Starting Ray.")
        _start_ray(options)
        # After Ray has set its own signal handlers.
        signal.signal(signal.SIGTERM, _raise_terminated)
        signal.signal(signal.SIGINT, _raise_interrupted)
        watches.append(RayWatch(silence_limit_s(options), True, _exit_without_ray))
        # Serve's controller would repeat a start-up error as a traceback, ahead of our one message.
        # Without a proxy, Serve has the address only for its log.
        serve.start(proxy_location="Disabled", http_options=address._asdict(), logging_config={"log_level": "CRITICAL"})
        has_serve = True
        watches.append(FrozenActors(_APPLICATION, silence_limit_s(options)))
        _deploy(options, port, listen)
        print(announcement(address.url(bool(listen.ssl_certfile)), _describe_engine(options)), flush=True)
        while True:
            # A signal that another thread takes does not end this sleep, and its handler only runs after it.
            time.sleep(_POLL_S)
    except _Terminated:
        # Ray's processes end with this one, so the limit holds however the clean-up goes.
        limit = threading.Timer(stop_time_s(options) - _EXIT_S, _exit_now)
        limit.daemon = True
        limit.start()
        print(f"Outrider is shutting down. Open requests have {drain_time_s(options):g} s.", flush=True)
        if has_serve:
            _drain(port, drain_time_s(options))
    finally:
        # A second Ctrl-C must not cut the clean-up short.
        _ignore(signal.SIGINT, signal.SIGTERM)
        if has_serve:
            _drain(port, 0)
            # `serve.shutdown` would also kill Serve's controller, which Ray reports as a failure.
            with suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
                serve.delete(_APPLICATION)
        # A watch that Ray keeps waiting could start another Ray after the shutdown. Then the reaper ends this one.
        if all([each.stop(_EXIT_S) for each in watches]):  # noqa: C419
            ray.shutdown()


def _start_ray(options: Options) -> None:
    import ray

    from ..app import resources_needed
    from ..model import MAX_STARTS

    # `_deploy` ends at a replica's first error, so only those that are killed count.
    os.environ["RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT"] = str(MAX_STARTS)
    start_reaper(os.getpid())
    needed = resources_needed(options, options.device == "cuda")
    # Ray's CPUs are only reservations, and on a small machine the processes outnumber the cores.
    num_cpus = math.ceil(needed["CPU"]) if needed["CPU"] > len(os.sched_getaffinity(0)) else None
    ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING, num_cpus=num_cpus)
    if needed["GPU"] > (found := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(
            f"{options.layout.size_options} needs {needed['GPU']:g} GPUs, and this machine has "
            f"{found:g}. Lower one of them."
        )


def _deploy(options: Options, port: ReservedPort, listen: ListenSettings) -> None:
    from ray import serve

    from ..app import OwnPort, bind_ingress
    from ..model import bind_model, new_launch_id
    from ..runtime.starting import startup_error_in

    ingress = bind_ingress((bind_model(options, new_launch_id()), options), port=OwnPort(port.lender_address, listen))
    serve.run_many([serve.RunTarget(ingress, _APPLICATION)], wait_for_applications_running=False)
    while (application := serve.status().applications[_APPLICATION]).status != "RUNNING":
        for deployment in application.deployments.values():
            if "Traceback" in deployment.message:
                raise StartupError(startup_error_in(deployment.message) or deployment.message)
        time.sleep(_POLL_S)


def _describe_engine(options: Options) -> str:
    """An ingress that is lost at this moment has a successor."""
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    while True:
        with suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
            handle: Any = serve.get_app_handle(_APPLICATION)
            if state := handle.start_state.remote(options).result(timeout_s=_ANSWER_TIMEOUT_S):
                return state.engine
        time.sleep(_POLL_S)


def _exit_now(code: int = 0) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)


def _exit_without_ray(cause: str) -> NoReturn:
    """A clean-up would wait for Ray, so the reaper does it."""
    from ..runtime.ray_watch import NOTICE_S

    time.sleep(NOTICE_S)
    with suppress(OSError):
        print(f"outrider: {cause}. Start the server again.", file=sys.stderr)
    _exit_now(1)


def _ignore(*numbers: int) -> None:
    """Under SIG_IGN, Python would report a signal that is already pending as an error."""
    for number in numbers:
        signal.signal(number, lambda *_: None)


def _raise_terminated(*_: Any) -> NoReturn:
    _ignore(signal.SIGTERM)
    raise _Terminated


def _raise_interrupted(*_: Any) -> NoReturn:
    _ignore(signal.SIGINT, signal.SIGTERM)
    raise KeyboardInterrupt


def _drain(port: ReservedPort, timeout_s: float) -> None:
    """Goes by the port, since requests can arrive a moment before Serve counts the ingress as running."""
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    with suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
        if port.is_lent:
            handle: Any = serve.get_app_handle(_APPLICATION)
            handle.drain.remote(timeout_s).result(timeout_s=timeout_s + _DRAIN_SLACK_S)
