"""How a request fails."""


class RequestError(ValueError):
    """The request is invalid. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(RuntimeError):
    """A valid request could not be finished."""
