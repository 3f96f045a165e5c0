"""Loads `openai-harmony` with the model's own vocabulary. By default the library would download one."""

import base64
import hashlib
import os
import tempfile
import threading
from pathlib import Path

from openai_harmony import HarmonyEncoding, HarmonyEncodingName, load_harmony_encoding
from tokenizers import Tokenizer

_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
# The library takes no other file than o200k_base.tiktoken.
_O200K_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
_O200K_TOKENS = 199_998
_ENVIRONMENT_LOCK = threading.Lock()


def _as_tiktoken(tokenizer: Tokenizer) -> bytes:
    """Byte-level BPE writes the unprintable bytes as the characters from U+0100 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    to_byte = {256 + index: byte for index, byte in enumerate(unprintable)}
    pieces = ((tokenizer.id_to_token(rank) or "").translate(to_byte) for rank in range(_O200K_TOKENS))
    encoded = (base64.b64encode(piece.encode("latin-1", errors="replace")) for piece in pieces)
    return b"".join(b"%s %d\n" % (piece, rank) for rank, piece in enumerate(encoded))


def load_encoding(tokenizer: Tokenizer) -> HarmonyEncoding | None:
    """None if the tokenizer's vocabulary is not o200k."""
    if hashlib.sha256(vocabulary := _as_tiktoken(tokenizer)).hexdigest() != _O200K_SHA256:
        return None
    with _ENVIRONMENT_LOCK, tempfile.TemporaryDirectory() as folder:
        Path(folder, "o200k_base.tiktoken").write_bytes(vocabulary)
        before = os.environ.get(_FOLDER_VARIABLE)
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
        finally:
            if before is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = before
