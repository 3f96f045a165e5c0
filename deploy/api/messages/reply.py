"""A reply in the shape of Anthropic's message, whole or as events."""

from ..chat.block_replies import Block, BlockReply
from ..errors import anthropic_error_body
from ..openai.logprob_formats import Json
from .blocks import signature_of

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


class MessageReply(BlockReply):
    ID_PREFIX, CALL_PREFIX = "msg_", "toolu"

    def _is_omitted(self, block: Block) -> bool:
        return block.kind == "reasoning" and not self._body.include_reasoning

    def _content_of(self, block: Block) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}
        if self._is_omitted(block):
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content_of(block)}]

    def _extended(self, block: Block, text: str) -> list[Json]:
        return [] if self._is_omitted(block) else [_delta(block, *_DELTAS[block.kind], text)]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if self._is_omitted(block):
            return [_delta(block, "signature_delta", "signature", signature_of(block.text)), stop]
        return [stop]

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
            "content": list(map(self._content_of, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
            "seed": self.requests[0].sampling.seed,
            **self._lease(),
        }

    def stream_start(self) -> bytes:
        return self._encode([{"type": "message_start", "message": self.snapshot()}])

    def keep_alive(self) -> bytes:
        return self._encode([{"type": "ping"}])

    def stream_end(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), **self._lease()}
        return self._encode([ending, {"type": "message_stop"}])

    def stream_failure(self, status: int, message: str) -> bytes:
        return self._encode([anthropic_error_body(status, message)])
