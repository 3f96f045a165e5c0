"""Prompts and conversations to token ids."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ...models.errors import StartupError, first_line
from ...models.families.config_spellings import config_for_tokenizer
from ..config.options import Options
from ..config.tool_parsers import HARMONY_TOOL_PARSER
from ..startup.hub import fetch_description, read_json
from .chat.template import ChatTemplate
from .control_encoder import MaskedEncoder, Span
from .control_marks import MarkedChat, PromptText, Scanner
from .harmony.chat import HarmonyChat, fit_settings
from .harmony.library import load_encoding
from .harmony.tokens import find_harmony
from .kimi_tokenizer import KIMI_CLASS, load_kimi_tokenizer
from .prompt_thinking import ThinkingHint, TypedMarkers


def load_tokenizer(options: Options, name: str, revision: str | None) -> Any:
    folder = fetch_description(name, revision, options.download_dir, options.trust_remote_code)
    try:
        tokenizer = _read_tokenizer(folder, options.trust_remote_code)
        if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # transformers raises many kinds
        raise StartupError(
            f"cannot load a fast tokenizer from {name} ({first_line(error)}). Name one with the tokenizer option."
        ) from None
    return tokenizer


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_tokenizer(folder: Path, trusts_code: bool) -> Any:
    settings = _settings(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") == KIMI_CLASS:
        return load_kimi_tokenizer(folder, settings)
    config = config_for_tokenizer(_settings(folder / "config.json"), folder)
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusts_code)


class PromptEncoder:
    def __init__(self, options: Options) -> None:
        self.tokenizer = load_tokenizer(options, *options.tokenizer_source)
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.harmony, self._defaults = find_harmony(self._backend), options.default_chat_template_kwargs
        if self.harmony:
            options = options.model_copy(update={"tool_call_parser": HARMONY_TOOL_PARSER})
        self._template = ChatTemplate(self.tokenizer, options)
        encoding = load_encoding(self._backend) if self.harmony and not options.chat_template else None
        self._harmony_chat = HarmonyChat(encoding) if encoding else None
        self.uses_harmony_library = encoding is not None
        self.wants_parts = encoding is not None or self._template.wants_parts
        markup = self._markup(options)
        self._scanner = None if options.allow_control_tokens else Scanner(self._backend, markup)
        self._typed_markers = TypedMarkers(options)
        self._masked_encoder = MaskedEncoder(self._backend, markup)

    def _markup(self, options: Options) -> str:
        template, thinking = self.tokenizer.chat_template or "", options.reasoning_config
        texts = list(template.values()) if isinstance(template, dict) else [template]
        if thinking:
            texts += [thinking.reasoning_start_str, thinking.reasoning_end_str]
        return "\n".join(filter(None, texts))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the GIL, so a long prompt holds up no stream.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_prompt(self, prompt: PromptText, add_special_tokens: bool = False) -> list[int]:
        if prompt.masked is None:
            return self.encode(prompt.text, add_special_tokens)
        return self._masked_encoder.encode(prompt, add_special_tokens)

    def encode_with_spans(self, prompt: PromptText) -> tuple[list[int], list[Span]]:
        """The tokens, and the characters of the prompt's text that each stands for."""
        if prompt.masked is None:
            encoding = self._backend.encode(prompt.text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        spans: list[Span] = []
        return self._masked_encoder.encode(prompt, False, spans), spans

    def chat_prompt(
        self, messages: list[dict[str, Any]], check: Callable[[str], None] | None = None, **settings: Any
    ) -> PromptText:
        """Renders OpenAI's messages so that control tokens in user and tool messages stay text.

        `settings` are those of `render_chat`. `check` may refuse the text before any time is spent on its tokens.
        """
        if self.harmony is None:
            return self._from_template(messages, check, **settings)
        given = settings["template_kwargs"] = fit_settings(self._defaults | (settings.get("template_kwargs") or {}))
        if self._harmony_chat:
            prompt = self._from_parts(self._harmony_chat.render(messages, **settings), check)
        else:
            prompt = self._from_template(messages, check, **settings)
        may_think = given.get("enable_thinking") is not False
        return prompt._replace(thinking=ThinkingHint.CHAT if may_think else ThinkingHint.ENDED)

    def _from_parts(self, parts: list[str], check: Callable[[str], None] | None) -> PromptText:
        """Control tokens and text take turns. As in the Harmony library, no message's text holds a control token."""
        text = "".join(parts)
        if check:
            check(text)
        if self._scanner is None or not self._scanner.count("\n".join(parts[1::2])):
            return PromptText(text)
        return PromptText(text, "".join("_" * len(part) if at % 2 else part for at, part in enumerate(parts)))

    def _from_template(
        self, messages: list[dict[str, Any]], check: Callable[[str], None] | None, **settings: Any
    ) -> PromptText:
        messages, tools = self._template.fit(messages, settings.pop("tools", None))
        text = self._template.render(messages, tools, **settings)
        if check:
            check(text)
        thinking = self._typed_markers.hint(text, self._template.render, messages, tools=tools, **settings)
        if self._scanner is None or not (marked := MarkedChat(self._scanner, messages)).has_marks:
            return PromptText(text, thinking=thinking)
        prompt = marked.read(self._template.render(marked.messages, tools, **settings))
        # Most fragments, such as a last character of "<", become no token.
        count = self._scanner.count
        is_harmless = not marked.has_whole_token and count(text) == count(prompt.masked or "")
        return (PromptText(text) if is_harmless else prompt)._replace(thinking=thinking)

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        """The template's text, which no longer tells who wrote a control token. Tokens come from `chat_prompt`."""
        if self.harmony:
            template_kwargs = fit_settings(self._defaults | (template_kwargs or {}))
        if self._harmony_chat:
            return "".join(
                self._harmony_chat.render(
                    messages, tools, add_generation_prompt, continue_final_message, template_kwargs
                )
            )
        messages, tools = self._template.fit(messages, tools)
        return self._template.render(messages, tools, add_generation_prompt, continue_final_message, template_kwargs)
