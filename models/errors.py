class StartupError(ValueError):
    """The engine cannot start. The message names the cause and the mend."""
