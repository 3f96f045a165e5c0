"""`outrider serve MODEL`: the Serve application, on a Ray of its own on this machine."""

import logging
import math
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from ..engine.config.options import Options, parse_options
from ..models.errors import StartupError
from .listener import HttpAddress, bind, is_listening
from .loopback import loopback_environment

_APPLICATION = "outrider"
# Beyond the drain's own time, for an ingress that does not answer.
_DRAIN_SLACK_S = 2.0
_EXIT_S = 0.5


class _Terminated(BaseException):
    pass


def serve_here(given: dict[str, Any]) -> None:
    host, port = given.pop("host"), given.pop("port")
    # Paths become absolute here, before the home folder changes.
    options = parse_options(given)
    with bind(HttpAddress(host, port)) as reserved:
        os.environ.update(loopback_environment(os.environ))
        if options.log_format == "json":
            os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
        from ..engine.config.resolve import resolve

        # Downloads show their progress here, and most mistakes end here, before Ray starts.
        options.device = "cuda" if resolve(options).device == "cuda" else "cpu"
        _serve(options, HttpAddress(host, reserved.getsockname()[1]))
    # The interpreter would take seconds more to unload torch.
    _exit_now()


def _serve(options: Options, address: HttpAddress) -> None:
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from .model import drain_time_s, stop_time_s

    has_serve = False
    try:
        _start_ray(options)
        # After Ray has set its own.
        signal.signal(signal.SIGTERM, _raise_terminated)
        # Serve's controller would repeat a start-up error as a traceback, ahead of our one message.
        # Without a proxy, Serve has the address only for its log.
        serve.start(proxy_location="Disabled", http_options=address._asdict(), logging_config={"log_level": "CRITICAL"})
        has_serve = True
        _deploy(options, address)
        print(f"Outrider is serving at http://{address.host}:{address.port}/v1", flush=True)
        while True:
            time.sleep(3600)
    except _Terminated:
        # Ray's processes end with this one, so the limit holds however the clean-up goes.
        limit = threading.Timer(stop_time_s(options) - _EXIT_S, _exit_now)
        limit.daemon = True
        limit.start()
        print(f"Outrider is shutting down. Open requests have {drain_time_s(options):g} s.", flush=True)
        if has_serve:
            _drain(address, drain_time_s(options))
    finally:
        # A second Ctrl-C must not cut the clean-up short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if has_serve:
            _drain(address, 0)
            # `serve.shutdown` would also kill Serve's controller, which Ray reports as a failure.
            with suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
                serve.delete(_APPLICATION)
        ray.shutdown()


def _start_ray(options: Options) -> None:
    import ray

    from .app import resources_needed

    needed = resources_needed(options, options.device == "cuda")
    # Ray's CPUs are only bookings, and on a small machine the processes outnumber them.
    num_cpus = math.ceil(needed["CPU"]) if needed["CPU"] > len(os.sched_getaffinity(0)) else None
    ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING, num_cpus=num_cpus)
    if needed["GPU"] > (found := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(
            f"tensor_parallel_size times data_parallel_size needs {needed['GPU']:g} GPUs, and this machine has "
            f"{found:g}. Lower one of them."
        )


def _deploy(options: Options, address: HttpAddress) -> None:
    from ray import serve

    from .app import bind_ingress
    from .model import bind_model, new_launch_id

    try:
        serve.run(bind_ingress((bind_model(options, new_launch_id()), options), address=address), name=_APPLICATION)
    except RuntimeError as error:
        applications = serve.status().applications.values()
        report = "\n".join([str(error), *(each.message for app in applications for each in app.deployments.values())])
        cause = re.search(r"StartupError: (.*)", report)
        raise StartupError(cause[1] if cause else report) from None


def _exit_now() -> NoReturn:
    sys.stdout.flush()
    os._exit(0)


def _raise_terminated(*_: Any) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def _drain(address: HttpAddress, timeout_s: float) -> None:
    """Goes by the port, since requests can arrive a moment before Serve counts the ingress as running."""
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    with suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
        if is_listening(address):
            handle: Any = serve.get_app_handle(_APPLICATION)
            handle.drain.remote(timeout_s).result(timeout_s=timeout_s + _DRAIN_SLACK_S)
