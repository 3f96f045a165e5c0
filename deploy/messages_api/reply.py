"""A reply in the shape of Anthropic's message, whole or as events."""

from pydantic_core import from_json

from ..block_replies import Block, BlockReply
from ..errors import anthropic_error_body
from ..logprob_formats import Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _input_of(written: str) -> Json:
    """The API has no place for arguments that are no object. Of those that broke off, it shows what is whole."""
    try:
        arguments = from_json(written, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _content_of(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input_of(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class MessageReply(BlockReply):
    ID_PREFIX, CALL_PREFIX = "msg_", "toolu"

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_of(block)}]

    def _extended(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ending(self) -> Json:
        if self.last is None or self.last.finish_reason == "length":
            return {"stop_reason": self.last and "max_tokens", "stop_sequence": None}
        if isinstance(self.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        return {"stop_reason": "tool_use" if self._parser.has_call else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        usage = {"input_tokens": self._num_prompt_tokens, "output_tokens": self._num_output_tokens}
        if self._options.enable_prompt_tokens_details:
            # Here the two add up to the prompt.
            cached = self._num_cached_tokens
            usage |= {"input_tokens": self._num_prompt_tokens - cached, "cache_read_input_tokens": cached}
        return usage

    def snapshot(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(_content_of, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
            "seed": self.requests[0].sampling.seed,
        }

    def stream_start(self) -> bytes:
        return self._encode([{"type": "message_start", "message": self.snapshot()}])

    def stream_end(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._encode([ending, {"type": "message_stop"}])

    def stream_failure(self, status: int, message: str) -> bytes:
        return self._encode([anthropic_error_body(status, message)])
