"""Prompts and conversations, in the shapes that vLLM's `LLM` takes."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from pydantic import BaseModel

from ..requests.errors import RequestError
from ..text.prompt_thinking import ThinkingHint
from ..text.prompts import PromptEncoder


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only returned with the result
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any] | BaseModel]

_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    thinking: ThinkingHint = ThinkingHint.RAW


def as_list(given: Any, param: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping | set | BaseModel) or not isinstance(given, Iterable):
        raise RequestError(f"{param} must be a list, and is of type {type(given).__name__}.", param)
    # An array's or a tensor's elements become Python's.
    return list(given.tolist() if hasattr(given, "tolist") else given)


def prompt_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    batch = as_list(prompts, "prompts")
    is_one = batch and not any(isinstance(each, Iterable) for each in batch) and hasattr(batch[0], "__index__")
    return [batch] if is_one else batch


def chat_batch(messages: Any) -> list[Any]:
    batch = as_list(messages, "messages")
    return [batch] if batch and isinstance(batch[0], Mapping | BaseModel) else batch


def encode_prompt(prompt: Any, encoder: PromptEncoder, add_special_tokens: bool) -> Encoded:
    if not isinstance(prompt, Mapping):
        if not isinstance(prompt, Iterable):
            raise RequestError(f"a prompt is text, token ids or a dict, and this is {prompt!r:.50}.", "prompt")
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key, value in prompt.items():
        if key not in _KEYS and value is not None and not (isinstance(value, Mapping) and not value):
            raise RequestError(f"the key {key!r:.50} is not supported. A prompt has {', '.join(_KEYS)}.", "prompt")
    text, token_ids, salt = map(prompt.get, _KEYS)
    if token_ids is not None:
        return Encoded(text, [_token_id(each) for each in as_list(token_ids, "prompt_token_ids")], salt)
    if not isinstance(text, str):
        raise RequestError("the dict needs text as prompt, or ids as prompt_token_ids.", "prompt")
    _check_text(text)
    return Encoded(text, encoder.encode(text, add_special_tokens), salt)


def encode_chat(conversation: Any, encoder: PromptEncoder, add_special_tokens: bool, **settings: Any) -> Encoded:
    messages = [as_dict(each) for each in as_list(conversation, "a conversation")]
    if not messages:
        raise RequestError("the conversation is empty.", "messages")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestError(f"message {index} is not a dict with a role.", "messages")
        # Some templates write a tool's result as JSON.
        if message["role"] != "tool":
            _check_content(message.get("content"), index)
    prompt = encoder.chat_prompt(messages, _check_text, **settings)
    return Encoded(prompt.text, encoder.encode_prompt(prompt, add_special_tokens), thinking=prompt.thinking)


def as_dict(given: Any) -> Any:
    """OpenAI's client returns its messages as pydantic's models."""
    if isinstance(given, BaseModel):
        return given.model_dump(exclude_none=True)
    return dict(given) if isinstance(given, Mapping) else given


def _check_content(content: Any, index: int) -> None:
    """A template would print anything else as Python does, or drop it."""
    for part in content if isinstance(content, list) else [content or ""]:
        text = part.get("text", part.get("refusal", part.get("thinking"))) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise RequestError(f"the content of message {index} is not text. Only text is supported.", "messages")


def _token_id(given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise RequestError(f"prompt holds {given!r:.50}, but token ids are whole numbers.", "prompt")
    return operator.index(given)


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the text holds half of a surrogate pair.", "prompt") from None
