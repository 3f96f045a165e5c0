"""Failures as HTTP statuses and error bodies."""

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...actors.client.endpoint import EngineDown
from ...engine.requests.errors import ContextOverflow, GenerationError, RequestError
from .openai.logprob_formats import Json
from .server.bodies import json_response


class NotFound(RequestError):
    pass


STATUS = {NotFound: 404, ContextOverflow: 400, RequestError: 400, GenerationError: 500, EngineDown: 503}
_COMMON_KINDS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_OPENAI_KINDS = {500: "internal_server_error", 501: "not_implemented_error", 503: "service_unavailable_error"}
_ANTHROPIC_KINDS = {413: "request_too_large", 500: "api_error", 501: "api_error", 503: "overloaded_error"}


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = (_COMMON_KINDS | _OPENAI_KINDS).get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def anthropic_error_body(status: int, message: str) -> Json:
    kind = (_COMMON_KINDS | _ANTHROPIC_KINDS).get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status, message, headers = STATUS[type(error)], str(error), None
    if "/v1/messages" in http.scope["path"]:
        return json_response(anthropic_error_body(status, message), status, headers)
    body = error_body(status, message, getattr(error, "param", None))
    # Codex CLI goes by this code alone. On the other routes, vLLM's clients expect the status there.
    if isinstance(error, ContextOverflow) and "/v1/responses" in http.scope["path"]:
        body["error"]["code"] = error.CODE
    return json_response(body, status, headers)
