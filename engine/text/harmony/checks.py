"""Start-up checks that a model's replies can be read. A misread one would show its thinking, or garble a call."""

import logging

from tokenizers import Tokenizer

from ....models.errors import StartupError
from ...config.options import Options
from ...config.tool_parsers import HARMONY_TOOL_PARSER
from ..prompts import PromptEncoder
from .tokens import CONTROL_TOKENS, HARMONY_REASONING_PARSER, Harmony

logger = logging.getLogger(__name__)

_CHANNEL = "<|channel|>"
_HEADERS = (
    "<|start|>assistant<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>"
)
_ADVICE = "Name the model's own tokenizer."


def check_harmony(options: Options, encoder: PromptEncoder, vocab_size: int) -> None:
    check_parsers(options, encoder.harmony is not None)
    template = encoder.tokenizer.chat_template
    if encoder.harmony is None:
        # These options say how to find the thinking in a format that only resembles Harmony.
        if not (options.reasoning_parser or options.reasoning_config):
            _refuse_partial(encoder.tokenizer.backend_tokenizer, str(template))
        return
    _check_tokens(encoder.harmony, vocab_size)
    if not (encoder.uses_harmony_library or options.chat_template):
        logger.warning(
            "The tokenizer has Harmony's tokens, but its vocabulary is not o200k, which openai-harmony needs. %s",
            "Its chat template renders the prompts instead. Replies are still read as Harmony."
            if template
            else "It has no chat template either, so chats are refused. Give one with the chat_template option.",
        )


def _refuse_partial(tokenizer: Tokenizer, template: str) -> None:
    if _CHANNEL in template or tokenizer.token_to_id(_CHANNEL) is not None:
        missing = ", ".join(each for each in CONTROL_TOKENS if tokenizer.token_to_id(each) is None)
        raise StartupError(
            f"the model uses Harmony's {_CHANNEL}, but its tokenizer lacks {missing}, so replies would show the "
            "analysis channel. Name the model's own tokenizer, or give the thinking's markers in reasoning_config."
        )


def _check_tokens(harmony: Harmony, vocab_size: int) -> None:
    if max(harmony.control_ids) >= vocab_size:
        raise StartupError(f"the tokenizer has Harmony tokens that the model lacks. {_ADVICE}")
    token_ids = harmony.tokenizer.encode(_HEADERS, add_special_tokens=False).ids
    # Such as by a space after each control token, as some SentencePiece tokenizers add.
    if (text := harmony.tokenizer.decode(token_ids, skip_special_tokens=False)) != _HEADERS:
        raise StartupError(
            f"the tokenizer changes Harmony's headers (to {text!r:.60}), so replies would be misread. {_ADVICE}"
        )


def check_parsers(options: Options, is_harmony: bool) -> None:
    """The tokenizer decides on Harmony. The options may only agree."""
    for option, own in (("tool_call_parser", HARMONY_TOOL_PARSER), ("reasoning_parser", HARMONY_REASONING_PARSER)):
        given = getattr(options, option)
        if is_harmony and given not in (None, own):
            raise StartupError(f"option {option}: the model replies in the Harmony format. Use {own!r}, or remove it.")
        if not is_harmony and given == own:
            raise StartupError(f"option {option}: {own!r} reads the Harmony format, whose tokens the tokenizer lacks.")
    if is_harmony and (given := options.reasoning_config) and (given.reasoning_start_str or given.reasoning_end_str):
        raise StartupError("option reasoning_config: the model's Harmony format has fixed markers. Remove it.")
