"""Engine outputs in OpenAI's reply shapes, whole or as a stream's chunks."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from ....engine.requests.merging import merge_outputs
from ....engine.requests.types import DraftCounts, Output, PositionLogprobs, Request
from ..chat.answer_parser import AnswerParser
from ..errors import error_body
from ..replies import Body, Reply, ReplyContext
from .custom_tools import CustomCalls
from .logprob_formats import CompletionLogprobs, Json, chat_logprobs, prompt_logprobs
from .protocol import BatchChatBody, ChatBody, CompletionBody, StreamOptions
from .transfer_params import params_of

_DONE = b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _acceptance(drafts: DraftCounts) -> Json:
    return {
        "num_spec_steps": drafts.steps,
        "num_draft_tokens": drafts.tokens,
        "num_accepted_draft_tokens": drafts.accepted,
        "mean_acceptance_length": 1 + drafts.accepted / max(1, drafts.steps),
        "draft_acceptance_rate": drafts.accepted / max(1, drafts.tokens),
    }


class _ChoicesReply(Reply[Body]):
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Body, requests: Sequence[Request], context: ReplyContext) -> None:
        super().__init__(body, requests, context)
        self._vocabulary, self._stream_options = context.vocabulary, body.stream_options or StreamOptions()
        self._head: Json = {"id": self.id, "created": self._created_s, "model": self._model}
        self._head["system_fingerprint"] = context.fingerprint
        self._num_unfinished = len(requests)

    @abstractmethod
    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        """A choice's text and logprobs."""

    @abstractmethod
    def _home_of_prompt(self, reply: Json, choice: Json) -> Json: ...

    def _add_choice(self, reply: Json, index: int, output: Output, is_first: bool) -> None:
        choice = {
            "index": index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **self._content(index, output, is_first),
        }
        if is_first:
            choice["seed"] = self.requests[index].sampling.seed
        if self._options.per_request_spec_decode_metrics == "summary":
            self._num_unfinished -= output.finish_reason is not None
            if not self._num_unfinished:
                reply["metrics"] = {"speculative_decoding": _acceptance(self._drafts)}
        home, prompt_ids = self._home_of_prompt(reply, choice), self.requests[index].prompt_ids
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
            if is_first:
                home["prompt_token_ids"] = prompt_ids
        if is_first and (count := self._body.prompt_logprobs) is not None and "prompt_logprobs" not in home:
            scores = [
                replace(each, token_ids=each.token_ids[:count], values=each.values[:count])
                for each in output.prompt_logprobs
            ]
            home["prompt_logprobs"] = prompt_logprobs(prompt_ids, scores, self._vocabulary)
        if self.requests[index].wants_lease and output.finish_reason:
            reply["kv_transfer_params"] = params_of(output.source)
        reply["choices"].append(choice)

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }
        if self._options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._num_cached_tokens}
        details = {"reasoning_tokens": self._num_reasoning_tokens} if self._thoughts else {}
        if self._body.prediction:
            details["accepted_prediction_tokens"] = self._drafts.predicted_accepted
            details["rejected_prediction_tokens"] = self._drafts.predicted - self._drafts.predicted_accepted
        if details:
            usage["completion_tokens_details"] = details
        return usage

    def whole(self) -> Json:
        reply = {**self._head, "object": self.WHOLE_OBJECT, "choices": [], "usage": self._usage()}
        for index, outputs in enumerate(self._collected):
            self._add_choice(reply, index, merge_outputs(outputs), is_first=True)
        return reply

    def stream_part(self, index: int, output: Output) -> bytes:
        return _event(self.chunk(index, output))

    def chunk(self, index: int, output: Output) -> Json:
        is_first = index not in self._cached_tokens
        output = self._count(index, output)
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": []}
        self._add_choice(chunk, index, output, is_first)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def stream_end(self) -> bytes:
        closing = {**self._head, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}
        return _event(closing) + _DONE if self._stream_options.include_usage else _DONE

    def stream_failure(self, status: int, message: str) -> bytes:
        return _event(error_body(status, message)) + _DONE


class CompletionReply(_ChoicesReply[CompletionBody]):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    @cached_property
    def _logprobs(self) -> list[CompletionLogprobs]:
        num_top = None if self._body.logprob_token_ids else self._body.logprobs
        return [CompletionLogprobs(self._vocabulary, num_top) for _ in self.requests]

    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        request, text, token_ids = self.requests[index], output.text, output.token_ids
        scores: Sequence[PositionLogprobs | None] = output.logprobs
        if self._body.echo and is_first:
            prompt = self._body.prompt[index // self._body.n]
            is_as_given = isinstance(prompt, str) and not self._body.truncate_prompt_tokens
            echoed = str(prompt) if is_as_given else self._vocabulary.tokenizer.decode(request.prompt_ids, False)
            text, token_ids, scores = (
                echoed + text,
                request.prompt_ids + token_ids,
                [None, *output.prompt_logprobs, *scores],
            )
        if request.logprobs.num_top < 0:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs[index].add(token_ids, scores)}

    def _home_of_prompt(self, reply: Json, choice: Json) -> Json:
        return choice


class ChatReply(_ChoicesReply[ChatBody]):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    @cached_property
    def _parsers(self) -> list[AnswerParser]:
        return [AnswerParser(self._body, request, self._options, self._vocabulary.harmony) for request in self.requests]

    @cached_property
    def _num_calls(self) -> list[int]:
        return [0] * len(self.requests)

    @cached_property
    def _custom_names(self) -> set[str]:
        return {tool.function.name for tool in self._body.tools if tool.custom}

    @cached_property
    def _custom_calls(self) -> list[CustomCalls]:
        return [CustomCalls(self._custom_names) for _ in self.requests]

    def _message(self, index: int, output: Output) -> Json:
        parser = self._parsers[index]
        if parser.is_plain:
            return {"content": output.text}
        message = {"content": ""}
        calls: list[Json] = []
        for kind, text in parser.add(output):
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append({"id": parser.new_call_id("call"), "type": "function", "function": function})
                self._num_calls[index] += 1
            elif kind == "arguments":
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
            elif kind == "break":
                message[text] = message.get(text, "") + "\n"
            else:
                message[kind] = message.get(kind, "") + text
        if self._custom_names:
            calls = self._custom_calls[index].convert(calls, output.finish_reason is not None, self._body.stream)
        if self._body.stream:
            calls = [{"index": n, **call} for n, call in enumerate(calls, self._num_calls[index] - len(calls))]
        return {**message, "content": message["content"] or None, "tool_calls": calls} if calls else message

    def _content(self, index: int, output: Output, is_first: bool) -> Json:
        body, message = self._body, self._message(index, output)
        if is_first:
            message = {"role": "assistant", **message}
            if body.echo and body.messages[-1].role == "assistant":
                message["content"] = body.messages[-1].text + (message["content"] or "")
        content: Json = {"delta" if body.stream else "message": message}
        if output.finish_reason == "stop" and self._parsers[index].has_call:
            content["finish_reason"] = "tool_calls"
        if self.requests[index].logprobs.num_top >= 0:
            content["logprobs"] = chat_logprobs(output.token_ids, output.logprobs, self._vocabulary)
        return content

    def _home_of_prompt(self, reply: Json, choice: Json) -> Json:
        return choice if isinstance(self._body, BatchChatBody) else reply
