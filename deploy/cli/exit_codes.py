"""The exit codes of the commands that run to an end."""

DONE = 0
FOUND_FAULT = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130
