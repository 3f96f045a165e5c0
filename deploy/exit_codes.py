"""How the commands that run to an end say how it went."""

DONE = 0
FOUND_FAULT = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130
