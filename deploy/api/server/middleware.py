"""The middleware before every route: request counters, the log of refusals, and CORS."""

import time
from collections.abc import Awaitable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....engine.config.options import Options
from ..errors import STATUS, error_response
from ..metrics import count_request
from ..tracing import ID_HEADER
from .refusals import RefusalLog, note_error

# Probes and scrapes, which would drown the clients' requests.
_PROBES = frozenset({"/health", "/ping", "/live", "/metrics"})


def _observed(app: ASGIApp) -> ASGIApp:
    """A client that leaves before its reply begins has no status, and is not counted."""
    refusals = RefusalLog()

    async def observing(scope: Scope, receive: Receive, send: Send) -> None:
        began_s, status = time.monotonic(), 0

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            return send(message)

        try:
            await app(scope, receive, send_and_note)
        except Exception:
            status = status or 500
            raise
        finally:
            handler = scope["route"].path_format if "route" in scope else "none"
            if status and scope["type"] == "http" and handler not in _PROBES:
                count_request(scope["method"], handler, status, time.monotonic() - began_s)
                if status >= 400:
                    refusals.add(scope, status)

    return observing


def _cors(options: Options) -> list[Middleware]:
    """Ahead of the keys, since a browser's preflight brings none."""
    if not options.allowed_origins:
        return []
    middleware = Middleware(
        CORSMiddleware,
        # As a browser writes them.
        allow_origins=[each.lower().rstrip("/") for each in options.allowed_origins],
        allow_methods=[each.upper() for each in options.allowed_methods],
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
        allow_private_network=True,
        expose_headers=(ID_HEADER, "Retry-After"),
    )
    return [middleware]


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    note_error(http.scope, error)
    return error_response(http, error)


def make_application(routes: Sequence[Route], options: Options) -> Starlette:
    return Starlette(
        routes=routes,
        middleware=[Middleware(_observed), *_cors(options)],
        exception_handlers=dict.fromkeys((*STATUS, HTTPException), _refuse),
    )
