"""The one timeout that comes from the environment, as in vLLM."""

import math
import os

from ...models.errors import StartupError

READY_TIMEOUT_VARIABLE = "VLLM_ENGINE_READY_TIMEOUT_S"


def ready_timeout_s() -> float:
    """How long a role may load, connect or compile."""
    given = os.environ.get(READY_TIMEOUT_VARIABLE, "600")
    try:
        if 0 < float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise StartupError(f"{READY_TIMEOUT_VARIABLE} is {given!r}. Set it to a positive number of seconds.")
