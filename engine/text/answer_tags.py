"""Strips the tags that ERNIE writes around its answer."""

from .tools.reader import Reader, Waits


class AnswerUnwrapper:
    """The closing tag counts only before the reply's end or a call, so an answer may quote it."""

    def __init__(self, start: str, end: str, call_openers: tuple[str, ...]) -> None:
        self._start, self._ends, self._call_openers = start, ("\n" + end, end), call_openers
        self._reader, self._parts = Reader(), list[str]()
        self._reading = self._read()

    def add(self, text: str, is_last: bool) -> str:
        self._reader.feed(text, is_last)
        next(self._reading, None)
        text = "".join(self._parts)
        self._parts.clear()
        return text

    def _read(self) -> Waits[None]:
        reader, give = self._reader, self._parts.append
        space = yield from reader.run_of()
        if (yield from reader.accept(self._start)):
            yield from reader.accept("\n")
            while end := (yield from reader.through(self._ends, give)):
                after = reader.mark()
                yield from reader.run_of()
                if not (yield from reader.peek()) or (yield from reader.sees(*self._call_openers)):
                    break
                reader.rewind(after)
                give(end)
        else:
            give(space)
        yield from reader.before((), give)
