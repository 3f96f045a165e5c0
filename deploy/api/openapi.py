"""The OpenAPI description of the routes that take a body. It gives the requests' fields, not the replies'."""

from collections.abc import Mapping

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from .openai.logprob_formats import Json
from .tracing import version


def describe_api(bodies: Mapping[str, type[BaseModel]]) -> Json:
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    replies = {"200": {"description": "JSON, or events with `stream`"}, "default": {"description": "an error"}}
    paths = {}
    for path, body in bodies.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, "responses": replies}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outrider", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
