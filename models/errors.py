class StartupError(ValueError):
    """The engine cannot start. The message names the cause and the fix."""


class TransientStartupError(StartupError):
    """The cause may pass, as an outage of the Hub or a lost host does, so the start is worth another try."""


class PeerLost(RuntimeError):
    """A collective failed. The fault is most likely another rank's."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
