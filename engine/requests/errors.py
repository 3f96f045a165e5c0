"""How a request fails."""


class RequestError(ValueError):
    """The request is invalid. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(RequestError):
    """Agents compact their history on this error. They recognise Anthropic's and OpenAI's wording, so keep it."""

    CODE = "context_length_exceeded"

    def __init__(self, problem: str, limit: int, advice: str = "Shorten the prompt", param: str = "prompt") -> None:
        context = f"This model's maximum context length is {limit} tokens ({self.CODE})"
        super().__init__(f"prompt is too long: {problem}. {context}. {advice}.", param)
        self._given = problem, limit, advice, param

    def __reduce__(self) -> tuple[type, tuple[str, int, str, str]]:
        return type(self), self._given


class GenerationError(RuntimeError):
    """A valid request could not be finished."""
