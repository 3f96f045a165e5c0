"""Runs a soak, prints its report, and gives the exit code."""

import asyncio
import signal
import sys
import time
from typing import Any

import aiohttp

from ....engine.config.api_keys import keys_in_force
from ..exit_codes import COULD_NOT_RUN, DONE, FOUND_FAULT
from .rounds import Soak
from .server import Server, ServerFailure
from .settings import SoakSettings

# A stream's first event holds the whole prompt's token ids.
_LONGEST_LINE_BYTES = 2**25


async def _wait_for_start(server: Server, timeout_s: float) -> None:
    """A Job may well start before its server. Serve answers 404 until the application is there."""
    deadline_s, has_told = time.monotonic() + timeout_s, False
    while True:
        try:
            await server.read("/health")
            return
        except ServerFailure as failure:
            if time.monotonic() >= deadline_s:
                raise
            if not has_told:
                print(f"Waiting up to {timeout_s:g} s for the server: {failure}", file=sys.stderr)
            has_told = True
            await asyncio.sleep(1)


async def _soak(settings: SoakSettings) -> int:
    # A connection that the server has closed as idle would fail its next request, through no fault of the engine.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    limits: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": _LONGEST_LINE_BYTES}
    keys = list(dict.fromkeys(keys_in_force(settings.api_key)))
    async with aiohttp.ClientSession(connector=connector, **limits) as session:
        soak = Soak(server := Server(session, settings.url, settings.timeout, keys), settings)
        try:
            await _wait_for_start(server, settings.timeout)
            await soak.prepare()
        except ServerFailure as failure:
            print(f"outrider: cannot soak {settings.url}: {failure}.", file=sys.stderr)
            return COULD_NOT_RUN
        running = asyncio.create_task(soak.run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        await asyncio.wait([running])
    if running.cancelled():
        soak.summary.problems.append("the run was interrupted")
    else:
        running.result()
    print(soak.summary)
    return FOUND_FAULT if soak.summary.problems else DONE


def run_soak(given: dict[str, Any]) -> int:
    settings = SoakSettings.parse(given)
    try:
        return asyncio.run(_soak(settings))
    except KeyboardInterrupt:
        return COULD_NOT_RUN
