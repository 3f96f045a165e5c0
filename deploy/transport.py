"""JSON bodies, in and out."""

import gc
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ..engine.config.schema import explain
from ..engine.requests.errors import RequestError
from ..engine.requests.json_budget import JsonBudget
from .logprob_formats import Json

Schema = TypeVar("Schema", bound=BaseModel)

MAX_BODY_BYTES = 32 * 2**20
# Whatever a body this short holds, it cannot fill the budget's memory.
_HARMLESS_BYTES = 2**18


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


async def read_body(http: HttpRequest) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request body exceeds {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")
    return bytes(body)


def parse_body(schema: type[Schema], raw: bytes) -> Schema:
    budget = JsonBudget() if len(raw) > _HARMLESS_BYTES else None
    with collector_paused(budget is not None):
        return validate(schema, _decode(raw, budget), budget)


@contextmanager
def collector_paused(is_large: bool) -> Iterator[None]:
    """It would walk a growing tree many times, holding the GIL. The thread that pauses it resumes it."""
    if not (is_large and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _decode(raw: bytes, budget: JsonBudget | None) -> Any:
    if budget:
        budget.left_bytes -= len(raw) * raw.startswith(BOM_UTF8)  # removing it makes a copy
        try:
            budget.spend(raw)
        except ValueError as error:
            raise RequestError(str(error)) from None
    try:
        # `model_validate_json` would build a second tree beside this one.
        return from_json(raw.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"Invalid JSON: {error}") from None


def validate(schema: type[Schema], given: Any, budget: JsonBudget | None) -> Schema:
    try:
        return schema.model_validate(given, context=budget)
    except ValidationError as error:
        param, message = explain(error)
    # Raised out here, so that it does not keep the first error, and with that the body.
    raise RequestError(message, param)
