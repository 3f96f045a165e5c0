"""Fault injection in an ingress, for tests and drills."""

import asyncio
import os
import signal
import time
from typing import Literal, Self

from pydantic import Field, model_validator

from ...engine.config.validation.schema import FieldError, Schema

# For the reply to get out first.
_DELAY_S = 0.2
_LONGEST_S = 3600.0


class IngressFault(Schema):
    kind: Literal["die", "stall"]
    seconds: float = Field(_LONGEST_S, gt=0, le=_LONGEST_S)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "seconds" in self.model_fields_set and self.kind == "die":
            raise FieldError("seconds", "'die' takes no time. Remove it.")
        return self

    def fire_soon(self) -> None:
        loop = asyncio.get_running_loop()
        if self.kind == "die":
            loop.call_later(_DELAY_S, os.kill, os.getpid(), signal.SIGKILL)
        else:
            loop.call_later(_DELAY_S, time.sleep, self.seconds)
