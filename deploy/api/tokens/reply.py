"""The reply of /inference/v1/generate, whole or as a stream's chunks."""

from collections.abc import Sequence

from ....engine.requests.types import Output, Request
from ..openai.logprob_formats import Json, chat_logprobs, token_logprobs
from ..openai.protocol import ChatBody
from ..openai.replies import ChatReply
from ..replies import ReplyContext
from .body import OutputMode


class GenerateReply(ChatReply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "generate-", "generation", "generation.chunk"

    def __init__(
        self,
        request_id: str | None,
        mode: OutputMode,
        body: ChatBody,
        requests: Sequence[Request],
        context: ReplyContext,
    ) -> None:
        super().__init__(body, requests, context)
        self._mode = mode
        self._head |= {"request_id": request_id or self.id, "output_mode": mode}

    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        if self._mode == "derender":
            return {"token_ids": output.token_ids, **super()._content(index, output, is_first)}
        content: Json = {"token_ids": output.token_ids}
        scoring, token_ids, scores = self.requests[index].logprobs, output.token_ids, output.logprobs
        if self._mode == "text":
            content["text"] = output.text
        if scoring.num_top >= 0 and self._mode == "text":
            content["logprobs"] = chat_logprobs(token_ids, scores, self._vocabulary)
        elif scoring.num_top >= 0:
            content["logprobs"] = token_logprobs(token_ids, scores, not scoring.token_ids, self._vocabulary)
        return content
