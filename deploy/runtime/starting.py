"""Slow and failed starts: which errors are retried, and what clients are told meanwhile."""

import asyncio
import itertools
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

from ray import serve
from ray.serve.schema import DeploymentStatusOverview
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...engine.config.options import Options
from ...models.errors import TransientStartupError
from ..api.server.keys import Keys
from ..api.server.middleware import make_application
from .exposure import has_api_key

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")

LONGEST_RETRY_DELAY_S = 30.0
_STARTING = "the server is starting. Try again shortly."


def retry_delays_s() -> Iterator[float]:
    return itertools.chain((1.0, 2.0, 4.0, 8.0, 16.0), itertools.repeat(LONGEST_RETRY_DELAY_S))


async def retry_transient(attempt: Callable[[], Awaitable[Result]]) -> Result:
    delays_s = retry_delays_s()
    while True:
        try:
            return await attempt()
        except TransientStartupError as error:
            logger.warning("The start failed: %s Trying again in %g s.", error, delay_s := next(delays_s))
        await asyncio.sleep(delay_s)


async def finish_unless_deleted(task: asyncio.Task[None]) -> None:
    """For a constructor whose task `__del__` cancels. Serve then kills the replica, but would first log an error."""
    await asyncio.wait([task])
    if task.cancelled():
        await asyncio.Event().wait()
    task.result()


def startup_error_in(message: str) -> str | None:
    """Serve keeps a constructor's error only as the text of a traceback."""
    found = re.search(r"StartupError: (.*)", message)
    return found and found[1]


def failure_of(name: str, deployment: DeploymentStatusOverview) -> str | None:
    """The cause, once Serve has given up on starting the deployment."""
    if deployment.status_trigger.value not in ("REPLICA_STARTUP_FAILED", "ROLLING_UPDATE_FAILED"):
        return None
    last_line = deployment.message.strip().rpartition("\n")[2]
    return startup_error_in(deployment.message) or f"no replica of {name} lived through its start ({last_line})."


async def own_deployments() -> dict[str, DeploymentStatusOverview]:
    """Those of this replica's application."""
    application = (await asyncio.to_thread(serve.status)).applications.get(serve.get_replica_context().app_name)
    return application.deployments if application else {}


class StartingApi:
    """Answers 503 until `application` is replaced. Without an ingress, Serve's proxy would hold each request."""

    def __init__(self, options: Options) -> None:
        self.failure: str | None = None
        methods = ["GET", "POST", "DELETE"]
        # The cause can name a model or a folder, so it takes a key like any other answer.
        probe = partial(self._refuse, not has_api_key(options))
        routes = [
            Route("/live", lambda _: Response()),
            *(Route(path, probe, methods=methods) for path in ("/health", "/ping", "/metrics")),
            Route(
                "/{path:path}",
                partial(self._refuse, True),
                methods=methods,
                middleware=[Middleware(Keys(options).guard)],
            ),
        ]
        self.application: ASGIApp = make_application(routes, options)

    async def _refuse(self, names_cause: bool, _: HttpRequest) -> Response:
        if self.failure:
            raise HTTPException(503, f"the server did not start{f': {self.failure}' if names_cause else '.'}")
        raise HTTPException(503, _STARTING, {"Retry-After": "5"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.application(scope, receive, send)
