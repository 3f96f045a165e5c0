"""/tokenize and /detokenize."""

from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, model_validator
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....engine.config.validation.schema import FieldError, ListOf
from ....engine.requests.errors import RequestError
from ....engine.requests.params import MAX_LISTED_IDS
from ....engine.requests.unknown_fields import RequestSchema
from ..chat.translated import ChatSource
from ..generation import Generation
from ..openai.logprob_formats import Json
from ..openai.protocol import ChatBody
from ..server.bodies import json_response


class TokenizeBody(ChatSource):
    UNSUPPORTED: ClassVar = dict.fromkeys(("chat_template", "documents"), ())
    IGNORED: ClassVar = frozenset({"media_io_kwargs", "mm_processor_kwargs", "response_format"})

    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool = False
    add_special_tokens: bool | None = None
    # These are checked as a chat request's.
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        for_chat = sorted(self.model_fields_set - {"model", "prompt", "return_token_strs", "add_special_tokens"})
        if self.prompt is None and self.messages is None:
            raise FieldError("prompt", "is required, or messages.")
        if self.prompt is not None and for_chat:
            raise FieldError(for_chat[0], "cannot be combined with prompt.")
        return self

    def as_chat(self) -> ChatBody:
        return self._chat_body({name: value for name, value in self if name not in ("prompt", "return_token_strs")})


class DetokenizeBody(RequestSchema):
    model: str | None = None
    tokens: ListOf[NonNegativeInt] = Field(max_length=MAX_LISTED_IDS)


class TokenApi:
    def __init__(self, generation: Generation) -> None:
        self._generation, self._prompter = generation, generation.prompter

    async def tokenize(self, http: HttpRequest) -> Response:
        body, run = await self._generation.read(http, TokenizeBody)
        return json_response(await run(self._tokenize, body))

    async def detokenize(self, http: HttpRequest) -> Response:
        body, run = await self._generation.read(http, DetokenizeBody)
        return json_response({"prompt": await run(self._detokenize, body.tokens)})

    def _tokenize(self, body: TokenizeBody) -> Json:
        if body.prompt is None:
            tokens = self._prompter.chat_token_ids(body.as_chat())
        else:
            tokens = self._prompter.encode(body.prompt, body.add_special_tokens is not False)
        names = list(map(self._prompter.vocabulary.tokenizer.id_to_token, tokens)) if body.return_token_strs else None
        limit = self._generation.config.max_model_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names}

    def _detokenize(self, tokens: list[int]) -> str:
        if max(tokens, default=0) >= (size := self._generation.config.target.spec.vocab_size):
            raise RequestError(f"tokens: ids run from 0 to {size - 1}.", "tokens")
        # The batch call releases the GIL.
        return self._prompter.vocabulary.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
