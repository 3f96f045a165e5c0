"""The address of a running server, as a flag."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def _root_of(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url[:200]!r} is no address like http://127.0.0.1:8000.")
    # OpenAI's clients are given the address with /v1, and so people paste that.
    return url.rstrip("/").removesuffix("/v1")


ServerUrl = Annotated[str, AfterValidator(_root_of)]
