"""The API keys that guard an ingress, and the tenant that each stands for."""

import hashlib
import os

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from ....engine.config.api_keys import keys_in_force
from ....engine.config.options import Options
from .tenants import SCOPE_KEY, UNLEARNED_KEY, Tenant

_REFUSAL = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
_ADMIN_KEY = "outrider.admin"


def is_admin(http: HttpRequest) -> bool:
    """On a server without keys, everyone is."""
    return http.scope.get(_ADMIN_KEY, True)


class Keys:
    """Looks up digests, so that neither a key's text nor its length shows in the time taken."""

    def __init__(self, options: Options) -> None:
        keys = keys_in_force(options.api_key)
        # Not by position: a prefill and a decode server must agree on a tenant, in whatever order they list the keys.
        names = [f"named {name}" for name in options.api_key_tenants] or [f"of key {key}" for key in keys]
        ids = [hashlib.sha256(os.fsencode(name)).hexdigest() if len(set(names)) > 1 else "" for name in names]
        digests = (hashlib.sha256(os.fsencode(key)).digest() for key in keys)
        learned = keys_in_force(options.training.api_keys) if options.training and options.training.api_keys else keys
        admins = keys_in_force(options.admin_api_key) if options.admin_api_key else keys * (len(set(keys)) == 1)
        holders = (
            (Tenant(tenant_id), key not in learned, key in admins) for tenant_id, key in zip(ids, keys, strict=True)
        )
        self._tenants = dict(zip(digests, holders, strict=True))

    def _find(self, headers: Headers) -> tuple[Tenant, bool, bool] | None:
        """The key's tenant, whether no head may learn from it, and whether it may scale the engine."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = (hashlib.sha256(each.encode("latin-1")).digest() for each in offered)
        return next((self._tenants[digest] for digest in digests if digest in self._tenants), None)

    def guard(self, route: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if (holder := self._find(Headers(scope=scope))) is None:
                raise HTTPException(401, _REFUSAL, {"WWW-Authenticate": "Bearer"})
            scope[SCOPE_KEY], scope[UNLEARNED_KEY], scope[_ADMIN_KEY] = holder
            await route(scope, receive, send)

        return guarded if self._tenants else route
