"""`/v1/models`. OpenAI's and Anthropic's clients ask at the same path, so a card has the fields of both."""

from datetime import UTC, datetime

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....engine.config.engine_config import EngineConfig
from ..errors import NotFound
from ..server.bodies import json_response


class ModelCards:
    def __init__(self, config: EngineConfig) -> None:
        now, limit = datetime.now(UTC).replace(microsecond=0), config.max_model_len
        openai = {"object": "model", "created": int(now.timestamp()), "owned_by": "outrider"}
        vllm = {"root": config.options.model, "parent": None, "max_model_len": limit}
        anthropic = {"type": "model", "created_at": now, "lifecycle": "active", "max_input_tokens": limit}
        anthropic["max_tokens"] = min(limit, config.max_output_tokens or limit)
        self._cards = {
            name: {"id": name, **openai, **vllm, "display_name": name, **anthropic}
            for name in config.options.served_model_name
        }

    async def list_all(self, _: HttpRequest) -> Response:
        names = list(self._cards)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(self._cards.values()), **page})

    async def retrieve(self, http: HttpRequest) -> Response:
        if not (name := http.path_params["name"]):
            return await self.list_all(http)
        if name not in self._cards:
            raise NotFound(f"the model {name[:200]!r} is not served here. See /v1/models.", "model")
        return json_response(self._cards[name])
