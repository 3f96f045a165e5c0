"""From a request's body to token ids, and to the engine's requests."""

from collections.abc import Callable

from ...engine.config.engine_config import EngineConfig
from ...engine.requests.errors import ContextOverflow, RequestError
from ...engine.requests.factory import RequestFactory
from ...engine.requests.params import DEFAULT_COMPLETION_TOKENS
from ...engine.requests.types import Request
from ...engine.text.control_marks import PromptText
from ...engine.text.prompt_thinking import ThinkingHint
from ...engine.text.prompts import PromptEncoder
from .openai.protocol import BatchChatBody, ChatBody, CompletionBody, GenerationBody
from .piece_encoder import PieceEncoder

# A text with more characters than this for each token of the context hardly ever fits, so it is counted first.
_USUAL_MOST_CHARS = 8
_COUNTED_CHARS = 2**16
# Of a batch this large, the prompts most likely to be refused are tried before the others are tokenised.
_LARGE_BATCH = 2**20


class Prompter:
    def __init__(self, config: EngineConfig, encoder: PromptEncoder) -> None:
        self._config, self._encoder, self._factory = config, encoder, RequestFactory(config, checks_grammars=False)
        self.vocabulary, self.check_token_ids = self._factory.vocabulary, self._factory.check_tokens
        self.thinking = self._factory.thinking
        self._max_characters = config.max_model_len * encoder.longest_token_chars
        self._pieces = PieceEncoder(encoder.tokenizer.backend_tokenizer, str(encoder.tokenizer.chat_template))

    def _render(self, body: ChatBody, check: Callable[[str], None] | None) -> PromptText:
        effort = body.reasoning_effort
        settings = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        encoder = self._encoder
        # A Harmony model that sees a tool would call it, and leave no answer.
        tools = [] if encoder.harmony and body.tool_choice == "none" else body.tools
        return encoder.chat_prompt(
            # The library takes a call's arguments as text, and templates take an object.
            [message.for_template(encoder.wants_parts, encoder.uses_harmony_library) for message in body.messages],
            check=check,
            add_generation_prompt=bool(body.add_generation_prompt),
            continue_final_message=body.continue_final_message,
            template_kwargs=settings | (body.chat_template_kwargs or {}),
            tools=[tool.for_template() for tool in tools] or None,
        )

    def chat_token_ids(self, body: ChatBody) -> list[int]:
        return self._encode(self._render(body, self._check_length), body.add_special_tokens)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode(PromptText(text), add_special_tokens)

    def _encode(self, prompt: PromptText, add_special_tokens: bool) -> list[int]:
        self._check_length(prompt.text)
        if prompt.masked is None and not add_special_tokens:
            return self._pieces.encode(prompt.text)
        return self._encoder.encode_prompt(prompt, add_special_tokens)

    def _check_length(self, text: str) -> None:
        """Refuses at once what could not fit, even in the longest tokens."""
        if len(text) > self._max_characters:
            raise self._too_long(text, len(text) // self._encoder.longest_token_chars)

    def _too_long(self, text: str, min_tokens: int) -> ContextOverflow:
        limit = self._config.max_model_len
        problem = f"{min_tokens} tokens > {limit - 1} maximum, at the least"
        return ContextOverflow(f"{problem}. Its {len(text)} characters exceed the context", limit)

    def _check_fit(self, text: str) -> None:
        """Tokenises a long text in pieces, and stops as soon as these are too many for the context."""
        self._check_length(text)
        if len(text) <= _USUAL_MOST_CHARS * (limit := self._config.max_model_len):
            return
        count = 0
        for start in range(0, len(text), _COUNTED_CHARS):
            # The cut may have split a token into many.
            piece = text[start : start + _COUNTED_CHARS]
            count += len(self._encoder.encode(piece, False)) - self._encoder.longest_token_chars
            if count > limit:
                raise self._too_long(text, count)

    def requests(self, body: ChatBody | CompletionBody) -> list[Request]:
        return self.chat_requests(body) if isinstance(body, ChatBody) else self.completion_requests(body)

    def token_requests(
        self, body: GenerationBody, token_ids: list[int], param: str, hint: ThinkingHint
    ) -> list[Request]:
        """With these ids in place of the body's own prompt."""
        self.check_token_ids(token_ids, param)
        if isinstance(body, ChatBody):
            self._check_tool_choice(body)
        return self._requests(token_ids, body, False, None, hint)

    def _check_tool_choice(self, body: ChatBody) -> None:
        reads_calls = self._config.options.enable_auto_tool_choice or self._encoder.harmony
        if body.callable_tools and body.tool_choice == "auto" and not reads_calls:
            raise RequestError(
                "tool_choice: 'auto', the default, needs a server with enable_auto_tool_choice and tool_call_parser. "
                "Without them, require a call or name a tool.",
                "tool_choice",
            )

    def chat_requests(self, body: ChatBody) -> list[Request]:
        self._check_tool_choice(body)
        prompt = self._render(body, None if body.truncate_prompt_tokens else self._check_fit)
        # A template that knows no tools drops them without a word. It may have escaped a name that is not ASCII.
        hidden = [name for name in body.callable_tools if name.isascii() and name not in prompt.text]
        if hidden and not body.enforces_calls:
            advice = "Start the server with a chat_template that has tools, or describe them in a message."
            raise RequestError(f"tools: the model's prompt would not mention {hidden[0]!r}. {advice}", "tools")
        return self._requests(prompt, self.for_model(body), body.add_special_tokens, None)

    def for_model(self, body: ChatBody) -> ChatBody:
        """With its enforced calls in the model's chat format."""
        return body.for_harmony() if self._encoder.harmony else body

    def batch_requests(self, body: BatchChatBody) -> list[Request]:
        return [request for each in body.chats() for request in self.chat_requests(each)]

    def completion_requests(self, body: CompletionBody) -> list[Request]:
        if body.prompt[2:] and sum(map(len, body.prompt)) > _LARGE_BATCH:
            # With a seed of its own, the trial leaves the server's seeds as they are.
            for prompt in (min(body.prompt, key=len), max(body.prompt, key=len)):
                self._completion_requests(prompt, body.model_copy(update={"seed": 0}))
        return [request for prompt in body.prompt for request in self._completion_requests(prompt, body)]

    def _completion_requests(self, prompt: str | list[int], body: CompletionBody) -> list[Request]:
        if isinstance(prompt, str) and not body.truncate_prompt_tokens:
            self._check_fit(prompt)
        given = PromptText(prompt) if isinstance(prompt, str) else prompt
        return self._requests(given, body, body.add_special_tokens, DEFAULT_COMPLETION_TOKENS)

    def _requests(
        self,
        prompt: PromptText | list[int],
        body: GenerationBody,
        add_special_tokens: bool,
        default_max_tokens: int | None,
        hint: ThinkingHint = ThinkingHint.RAW,
    ) -> list[Request]:
        """`hint` is for token ids. A text brings its own."""
        limit = self._config.max_model_len
        if isinstance(prompt, PromptText):
            hint = prompt.thinking
            if body.truncate_prompt_tokens:
                prompt = prompt.last(self._max_characters)
            prompt = self._encode(prompt, add_special_tokens)
        requests = self._factory.make(prompt, body.for_engine(), default_max_tokens, hint)
        prompt = requests[0].prompt_ids
        if body.max_tokens and len(prompt) + body.max_tokens > limit and not body.CUTS_MAX_TOKENS:
            name = body.name_of("max_tokens")
            problem = f"{len(prompt)} prompt tokens and {name} of {body.max_tokens} exceed the context"
            advice = f"Lower {name} to {limit - len(prompt)}, or shorten the prompt"
            raise ContextOverflow(problem, limit, advice, name)
        return requests
