"""A tenant is whoever holds one API key, or keys that were declared to share. None can learn of another's requests."""

import hmac
from typing import NamedTuple

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from ....engine.requests.types import Request
from ....engine.supervision.report import Report

SCOPE_KEY = "outrider.tenant"
# Set for a key that `online_training` may not learn from. Its tenant may have other keys.
UNLEARNED_KEY = "outrider.unlearned"
# A request's id has 32 characters. The last 8 show its tenant, to that tenant alone.
_STEM_CHARS, _ID_CHARS = 24, 32


class Tenant(NamedTuple):
    """`id` is a digest, and empty where all clients are one tenant."""

    id: str = ""

    def _signed(self, request_id: str) -> str:
        stem = request_id[:_STEM_CHARS]
        tag = hmac.digest(self.id.encode(), stem.encode(), "sha256").hex()
        return (stem + tag)[:_ID_CHARS] + request_id[_ID_CHARS:]

    def claim(self, requests: list[Request]) -> list[Request]:
        """The salt keys the prefix cache, the suffix table, compiled grammars and KV leases."""
        if not self.id:
            return requests
        return [
            replace(
                each,
                request_id=self._signed(each.request_id),
                follows=each.follows and self._signed(each.follows),
                cache_salt=self.id + each.cache_salt,
            )
            for each in requests
        ]

    def view_of(self, report: Report) -> Report:
        """A hang report with only this tenant's requests, and without errors' messages, which can quote a prompt."""
        if not self.id:
            return report
        summary, processes = report["summary"], []
        for process in report["processes"]:
            first_line = (process["error"] or "").partition("\n")[0]
            kind = first_line.partition(":")[0]
            summary = summary.replace(first_line, kind)
            processes.append(process | {"error": kind or None})
        own_ids = [each for each in report["request_ids"] if each == self._signed(each)]
        return report | {"summary": summary, "request_ids": own_ids, "processes": processes}


def claim(http: HttpRequest, requests: list[Request]) -> list[Request]:
    """Marks the requests as those of the caller's key."""
    if http.scope.get(UNLEARNED_KEY):
        requests = [replace(each, trains_head=False) for each in requests]
    return tenant_of(http).claim(requests)


def tenant_of(http: HttpRequest) -> Tenant:
    return http.scope.get(SCOPE_KEY, Tenant())
