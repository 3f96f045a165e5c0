"""`outrider serve MODEL`: the Serve application, on a Ray of its own on this machine."""

import logging
import math
import os
import re
import signal
import socket
import sys
import time

from ..engine.config.options import Options, parse_options
from ..models.errors import StartupError
from .flags import parse_flags
from .loopback import loopback_environment


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        given = parse_flags(sys.argv[1:])
        host, port = given.pop("host"), given.pop("port")
        # Paths become absolute here, before the home folder changes.
        options = parse_options(given)
        _check_port(host, port)
        os.environ.update(loopback_environment(os.environ))
        from ..engine.config.resolve import resolve

        # Downloads show their progress here, and most mistakes end here, before Ray starts.
        options.device = "cuda" if resolve(options).device == "cuda" else "cpu"
        _serve(options, host, port)
    except StartupError as error:
        sys.exit(f"outrider: {error}")
    except KeyboardInterrupt:
        pass


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None


def _serve(options: Options, host: str, port: int) -> None:
    import ray
    from ray import serve

    from .app import build, resources_needed

    needed = resources_needed(options, options.device == "cuda")
    # Ray's CPUs are only bookings, and on a small machine the processes outnumber them.
    num_cpus = math.ceil(needed["CPU"]) if needed["CPU"] > len(os.sched_getaffinity(0)) else None
    try:
        ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING, num_cpus=num_cpus)
        if needed["GPU"] > (found := ray.cluster_resources().get("GPU", 0)):
            raise StartupError(
                f"tensor_parallel_size times data_parallel_size needs {needed['GPU']:g} GPUs, and this machine has "
                f"{found:g}. Lower one of them."
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Serve's controller would repeat a start-up error as a traceback, ahead of our one message.
        serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "CRITICAL"})
        try:
            serve.run(build(options.model_dump()))
        except RuntimeError as error:
            applications = serve.status().applications.values()
            report = "\n".join(
                [str(error), *(each.message for app in applications for each in app.deployments.values())]
            )
            cause = re.search(r"StartupError: (.*)", report)
            raise StartupError(cause[1] if cause else report) from None
        print(f"Outrider is serving at http://{host}:{port}/v1", flush=True)
        while True:
            time.sleep(3600)
    finally:
        # A second Ctrl-C must not cut the clean-up short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if ray.is_initialized():
            serve.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main()
