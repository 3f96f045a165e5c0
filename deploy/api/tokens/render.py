"""From a request of the usual APIs to the generate request that samples the same tokens."""

from ....engine.config.engine_config import EngineConfig
from ....engine.requests.params import SamplingParams
from ....engine.requests.types import Request
from ....engine.text.prompt_thinking import PromptThinking
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody, GenerationBody

_OUTER_FIELDS = {"model", "stream", "stream_options", "cache_salt", "priority", "return_token_ids"}
# The prompt is cut already.
_SAMPLING_FIELDS = SamplingParams.model_fields.keys() - _OUTER_FIELDS - {"truncate_prompt_tokens"}


def generate_request(
    body: GenerationBody, request: Request, id_prefix: str, config: EngineConfig, thinking: PromptThinking
) -> Json:
    """The defaults are written out, since the server that generates may have others."""
    asked = body.for_engine().model_dump(mode="json", include=_SAMPLING_FIELDS, exclude_unset=True, exclude_none=True)
    rendered = {
        "request_id": id_prefix + request.request_id,
        "token_ids": request.prompt_ids,
        "sampling_params": config.sampling_defaults | asked | {"max_tokens": request.max_len - len(request.prompt_ids)},
        **body.model_dump(mode="json", include=_OUTER_FIELDS, exclude_unset=True, exclude_none=True),
    }
    if body.kv_transfer_params:
        rendered["kv_transfer_params"] = body.kv_transfer_params.model_dump(mode="json", exclude_unset=True)
    if isinstance(body, ChatBody):
        fields = {"tools", "tool_choice", "parallel_tool_calls", "include_reasoning"}
        rendered["parse_context"] = body.model_dump(mode="json", include=fields, exclude_none=True)
        rendered["reasoning_ended"] = thinking.reasoning_ended(request)
    return rendered
