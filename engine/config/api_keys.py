"""Validates API keys. A key that is empty or unexpanded stops the start, so the server is never open by accident."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from ...models.errors import StartupError

KEY_VARIABLE = "VLLM_API_KEY"
EMPTY_KEY = "is empty. Give the key, or remove this to serve without one."
# As shells, Compose, Kubernetes and Helm write them.
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|^\$([A-Z][A-Z0-9]*|\w*_\w*)$")


def _checked(key: SecretStr) -> SecretStr:
    # A Secret that was made from a file ends in a line break, which no header can hold.
    text = key.get_secret_value().strip()
    if not text:
        raise ValueError(EMPTY_KEY)
    if _PLACEHOLDER.search(text):
        raise ValueError(f"is a variable that nothing expanded. Give the key itself, here or in {KEY_VARIABLE}.")
    return SecretStr(text)


ApiKeys = Annotated[list[SecretStr], AfterValidator(lambda keys: list(map(_checked, keys)))]


def keys_in_force(given: list[SecretStr]) -> list[str]:
    """Those that were given, or else the environment's."""
    if not given and KEY_VARIABLE in os.environ:
        try:
            given = [_checked(SecretStr(os.environ[KEY_VARIABLE]))]
        except ValueError as error:
            raise StartupError(f"the variable {KEY_VARIABLE} {error}") from None
    return [key.get_secret_value() for key in given]
