class StartupError(ValueError):
    """The engine cannot start. The message names the cause and the mend."""


class PeerLost(RuntimeError):
    """A collective failed. The fault is most likely another rank's."""
