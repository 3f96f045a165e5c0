"""Collects a launch's problems, so that one try reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from ....models.errors import StartupError, TransientStartupError


class CombinedStartupError(StartupError):
    """Its `args` are the problems. Its text is one line, since Serve passes an error on as a line of a traceback."""

    def __str__(self) -> str:
        return " ".join(f"({number}) {problem}" for number, problem in enumerate(self.args, 1))


def problems_in(error: StartupError) -> list[str]:
    return list(error.args) if isinstance(error, CombinedStartupError) else [str(error)]


class Problems:
    def __init__(self) -> None:
        self.found: list[str] = []
        # The dotted names of bad options that were left at their defaults. Problems that follow from them are not
        # reported.
        self.dropped: set[str] = set()

    def add(self, problem: str) -> None:
        if problem not in self.found:
            self.found.append(problem)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records a `StartupError` and goes on. A transient one is raised instead, so that the caller can retry."""
        try:
            yield
        except StartupError as error:
            if isinstance(error, TransientStartupError) and not self.found:
                raise
            for problem in problems_in(error):
                self.add(problem)

    def error(self) -> StartupError:
        return CombinedStartupError(*self.found) if self.found[1:] else StartupError(*self.found)

    def raise_if_any(self) -> None:
        if self.found:
            raise self.error()
