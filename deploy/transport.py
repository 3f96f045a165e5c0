"""JSON bodies, in and out."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ..engine.config.schema import explain
from ..engine.requests.errors import RequestError
from .logprob_formats import Json

Schema = TypeVar("Schema", bound=BaseModel)

MAX_BODY_BYTES = 32 * 2**20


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
    try:
        return schema.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise request_error(error) from None


def request_error(error: ValidationError) -> RequestError:
    param, message = explain(error)
    return RequestError(message, param)
