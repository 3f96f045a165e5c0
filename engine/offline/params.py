"""The sampling fields as a Python program uses them: it may assign them, and `max_tokens=None` lifts the limit."""

from typing import Any, ClassVar, Self

from pydantic import Field

from ..config.validation.schema import FieldError, Schema
from ..requests import params


class _Assignable(Schema):
    def __setattr__(self, name: str, value: Any) -> None:
        """pydantic's own check of an assignment would skip the screening of keys, and keep a value that it refuses."""
        checked = type(self)(**self._given() | {name: value})
        self.__dict__.update(checked.__dict__)
        object.__setattr__(self, "__pydantic_fields_set__", checked.model_fields_set)

    def _given(self) -> dict[str, Any]:
        """A default list may have been changed in place."""
        return {
            field.alias or name: getattr(self, name)
            for name, field in type(self).model_fields.items()
            if name in self.model_fields_set or getattr(self, name) != field.default
        }


class StructuredOutputsParams(_Assignable, params.StructuredOutputs):
    """One of `json`, `regex`, `choice`, `grammar` and `json_object`."""


class SamplingParams(_Assignable, params.SamplingParams):
    """How to generate. The HTTP routes take the same fields, except `detokenize`."""

    UNSUPPORTED: ClassVar = {
        **params.SamplingParams.UNSUPPORTED,
        "best_of": (1,),
        "extra_args": ({},),
        "logits_processors": ([],),
        # It only ever applied to slow tokenizers.
        "spaces_between_special_tokens": (True, False),
        **dict.fromkeys(("flat_logprobs", "skip_reading_prefix_cache"), (False,)),
    }

    # Left out of a dump, so that a dump is a valid body for the HTTP routes.
    detokenize: bool = Field(default=True, exclude=True)

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        if "max_tokens" in fields:
            self.model_fields_set.add("max_tokens")

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("detokenize") is False and given.get("stop"):
            raise FieldError("stop", "needs detokenize.")
        return super().normalize(given)

    def clone(self, **changes: Any) -> Self:
        """A copy, which is checked anew."""
        return type(self)(**self._given() | changes)
