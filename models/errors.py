class StartupError(ValueError):
    """The engine cannot start. The message names the cause and the mend."""


class TransientStartupError(StartupError):
    """The cause may pass, as an outage of the Hub or a lost host does, so the start is worth another try."""


class PeerLost(RuntimeError):
    """A collective failed. The fault is most likely another rank's."""
