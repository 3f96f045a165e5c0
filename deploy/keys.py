"""The API keys that guard an ingress."""

import hashlib
import hmac
import os

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ..engine.config.options import Options

KEY_VARIABLE = "VLLM_API_KEY"
_REFUSAL = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."


class Keys:
    """Compares digests, so that neither a key's text nor its length shows in the time taken."""

    def __init__(self, options: Options) -> None:
        keys = [key.get_secret_value() for key in options.api_key] or [os.environ.get(KEY_VARIABLE, "")]
        # A Secret that was made from a file ends in a line break, which no header can hold.
        self._digests = [hashlib.sha256(os.fsencode(key.strip())).digest() for key in keys if key]

    def _admits(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(each.encode("latin-1")).digest() for each in offered if each]
        return sum(hmac.compare_digest(theirs, ours) for theirs in digests for ours in self._digests) > 0

    def guard(self, route: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if not self._admits(Headers(scope=scope)):
                raise HTTPException(401, _REFUSAL, {"WWW-Authenticate": "Bearer"})
            await route(scope, receive, send)

        return guarded if self._digests else route
