"""Paths among the options. Actors may have another home and working folder than the process that reads them."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def local_path(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        expanded = os.path.expanduser(value)
        return os.path.abspath(expanded) if os.path.exists(expanded) else expanded
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _absolute(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError(f"{path[:200]!r} is no path.")
    return os.path.abspath(os.path.expanduser(path))


NameOrPath = Annotated[str, BeforeValidator(local_path), Field(min_length=1)]
AbsolutePath = Annotated[str, BeforeValidator(_as_text), AfterValidator(_absolute)]
