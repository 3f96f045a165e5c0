"""Which added tokens give a prompt its structure, and which are ordinary text."""

import re

from tokenizers import AddedToken, Tokenizer

_MARKUP = re.compile(r"<[^<>]+>|\[/?[a-z]?[A-Z][A-Z_\d]+\]|[|\uff5c].+[|\uff5c]")
# Gemma has added tokens for these, which it learnt from web pages.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|hr|html|i|iframe|img|li|ol|p|pre|s|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def control_tokens(tokenizer: Tokenizer, markup: str) -> dict[int, AddedToken]:
    """`markup` is what the server writes around messages: the chat template, and the thinking markers."""
    return {index: token for index, token in tokenizer.get_added_tokens_decoder().items() if _controls(token, markup)}


def _controls(token: AddedToken, markup: str) -> bool:
    """The `special` flag is not enough: DeepSeek's turns and Qwen's <tool_response> lack it."""
    text = token.content.strip()
    if token.special:
        return bool(text)
    is_words, has_letters = re.fullmatch(r"[\w\s▁]*", text), any(map(str.isalpha, text))
    if is_words or not has_letters:
        return False
    return text in markup or bool(_MARKUP.fullmatch(text) and not _HTML.fullmatch(text))


def is_in_model(tokenizer: Tokenizer, token_id: int, text: str) -> bool:
    """Whether the model makes this token of plain text too, as one that came from SentencePiece may."""
    model = tokenizer.model
    return model.token_to_id(text) == token_id and [each.id for each in model.tokenize(text)] == [token_id]
