"""Reads and parses request bodies within limits, and writes JSON replies."""

import asyncio
import gc
import io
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

from ....engine.config.validation.schema import explain
from ....engine.requests.errors import RequestError
from ....engine.requests.json_budget import JsonBudget
from ....engine.requests.unknown_fields import ignoring_unknown_fields
from ..openai.logprob_formats import Json

Schema = TypeVar("Schema", bound=BaseModel)

MAX_BODY_BYTES = 32 * 2**20
UPLOAD_TIMEOUT_S = 30
MIN_UPLOAD_BYTES_PER_S = 1024
# Whatever a body this short holds, it cannot fill the budget's memory.
LARGE_BODY_BYTES = 2**20


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


async def read_body(http: HttpRequest) -> bytes:
    # The HTTP server has checked that it is a number.
    _check_length(int(http.headers.get("content-length", 0)))
    body, clock = io.BytesIO(), asyncio.get_running_loop().time
    deadline_s = clock() + UPLOAD_TIMEOUT_S
    try:
        async with asyncio.timeout_at(deadline_s) as timeout:
            async for part in http.stream():
                _check_length(body.tell() + len(part))
                body.write(part)
                # Each byte earns time, but a fast start cannot pay for a long stall.
                deadline_s = min(deadline_s + len(part) / MIN_UPLOAD_BYTES_PER_S, clock() + UPLOAD_TIMEOUT_S)
                timeout.reschedule(deadline_s)
    except TimeoutError:
        raise HTTPException(
            408,
            f"the request body stopped for {UPLOAD_TIMEOUT_S} s, or came slower than {MIN_UPLOAD_BYTES_PER_S} bytes "
            f"a second, after {body.tell()} bytes. Send it again.",
            {"Connection": "close"},
        ) from None
    return body.getvalue()  # this makes no copy


def _check_length(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        # The connection stays open and discards the rest: a client that is still sending would see only a reset.
        raise HTTPException(413, f"the request body exceeds {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")


def parse_body(schema: type[Schema], raw: bytes) -> Schema:
    budget = JsonBudget() if len(raw) > LARGE_BODY_BYTES else None
    with collector_paused(budget is not None):
        return validate(schema, _decode(raw, budget), budget)


@contextmanager
def collector_paused(is_large: bool) -> Iterator[None]:
    """Pauses the garbage collector, which would walk a growing tree many times with the GIL held."""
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
        with ignoring_unknown_fields():
            return schema.model_validate(given, context=budget)
    except ValidationError as error:
        param, message = explain(error)
    # Raised out here, so that it does not keep the first error, and with that the body.
    raise RequestError(message, param)
