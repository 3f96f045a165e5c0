"""A model's chat template, and how a conversation must be given to it."""

from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from ....models.errors import StartupError, first_line
from ...config.options import Options
from ...requests.errors import RequestError
from ...startup.hub import fetch_description, read_json
from ...startup.preflight import read_chat_template
from .deepseek_tools import DeepSeekTools, has_deepseek_calls
from .fitting import fit_messages, fit_tools, with_calls_as_text
from .limits import find_limits
from .messages import Message, Tools, read_message, text_of, with_content_as

# These would steer transformers' own call, not the template.
_RESERVED_KWARGS = frozenset(
    {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "messages"}
    | {"max_length", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "self", "tokenize"}
    | {"tokenizer_kwargs", "tools", "truncation"}
)
_PROBE = "Is this text shown?"


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Options) -> None:
        """Gives the tokenizer the template that the options ask for."""
        self._tokenizer, self._defaults = tokenizer, options.default_chat_template_kwargs
        self._tool_parser = options.tool_call_parser
        self._is_deepseek_v32 = _wants_deepseek_v32(options, tokenizer)
        if options.chat_template:
            tokenizer.chat_template = read_chat_template(options.chat_template)
        elif self._is_deepseek_v32:
            tokenizer.chat_template = files(__package__).joinpath("deepseek_v32.jinja").read_text(encoding="utf-8")
        if reserved := sorted(_RESERVED_KWARGS.intersection(self._defaults)):
            raise StartupError(f"option default_chat_template_kwargs: it may not set {reserved[0]}.")

        self._deepseek_tools: DeepSeekTools | None = None
        asked = options.chat_template_content_format
        self.wants_parts = asked == "openai" or (asked == "auto" and self._needs_parts())
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {}}}
        if has_deepseek_calls(tokenizer.chat_template) and _PROBE not in self._try("Hello", [tool]):
            self._deepseek_tools = DeepSeekTools(tokenizer.chat_template)
        # A template may treat messages differently beside tools, and a model may have a second one for them.
        self._limits = {with_tools: find_limits(self._render_probe, with_tools) for with_tools in (False, True)}

    def _needs_parts(self) -> bool:
        """Whether the template shows a message's text only if that comes as a list of parts."""
        part = {"type": "text", "text": _PROBE}
        return _PROBE not in self._try(_PROBE) and _PROBE in self._try([part]).replace(str(part), "")

    def _try(self, content: object, tools: Tools = None) -> str:
        try:
            return self.render([{"role": "user", "content": content}], tools)
        except RequestError:
            return ""

    def _render_probe(self, messages: list[Message], tools: Tools) -> str:
        return self.render([with_content_as(each, self.wants_parts) for each in messages], tools)

    def fit(self, messages: Iterable[Any], tools: Tools) -> tuple[list[Message], Tools]:
        """OpenAI's messages and tools, as this template takes them."""
        limits = self._limits[bool(tools)]
        fitted = fit_messages([read_message(each, index) for index, each in enumerate(messages)], limits)
        if limits.drops_calls:
            fitted = [with_calls_as_text(each, self._tool_parser) for each in fitted]
        return [with_content_as(each, self.wants_parts) for each in fitted], fit_tools(tools, limits)

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Takes what `fit` gives."""
        if not self._tokenizer.chat_template:
            raise RequestError("the model has no chat template. Start it with the chat_template option.", "messages")
        if reserved := sorted(_RESERVED_KWARGS.intersection(template_kwargs or ())):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}.", "chat_template_kwargs")

        def apply(conversation: list[Message]) -> str:
            return self._tokenizer.apply_chat_template(
                conversation,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                **self._defaults | (template_kwargs or {}),
            )

        try:
            if self._deepseek_tools:
                return self._deepseek_tools.render(apply, messages, tools, continue_final_message)
            text = apply(messages)
        except Exception as error:  # a template runs arbitrary expressions on the client's values
            raise RequestError(f"the chat template refused the messages: {first_line(error)}", "messages") from None
        if self._is_deepseek_v32 and continue_final_message:
            return _with_open_thought(text, messages[-1])
        return text


def _with_open_thought(text: str, last: Message) -> str:
    """A final message that holds only thinking goes on with that."""
    thought = last.get("reasoning_content")
    is_open = thought and not text_of(last) and text.endswith(f"{thought}</think>")
    return text.removesuffix("</think>") if is_open else text


def _wants_deepseek_v32(options: Options, tokenizer: Any) -> bool:
    if options.chat_template or options.tokenizer_mode != "auto":
        return not options.chat_template and options.tokenizer_mode == "deepseek_v32"
    # DeepSeek-V3.2-Exp has the same architecture, and a template with V3.1's format.
    if tokenizer.chat_template:
        return False
    config = fetch_description(options.model, options.revision, options.download_dir) / "config.json"
    settings = (read_json(config) if config.exists() else {}) | options.hf_overrides
    return "DeepseekV32ForCausalLM" in (settings.get("architectures") or ())
