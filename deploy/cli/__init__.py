"""The `outrider` command."""

import signal
import sys

from ...engine.config.validation.problems import problems_in
from ...models.errors import StartupError
from .commands import COMMANDS
from .exit_codes import COULD_NOT_RUN, INTERRUPTED
from .flags import find_command, has_flag, parse_flags
from .help import command_help, overview


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    argv = sys.argv[1:]
    command = argv[0] if argv else ""
    try:
        sys.exit(run(argv))
    except StartupError as error:
        for problem in problems_in(error):
            print(f"outrider: {problem}", file=sys.stderr)
        sys.exit(1 if command in ("serve", "check") else COULD_NOT_RUN)
    except KeyboardInterrupt:
        if command in ("capture", "train", "bench", "check"):
            sys.exit(INTERRUPTED)


def run(argv: list[str]) -> int:
    """Returns the exit code. Each command imports only what it needs."""
    if has_flag(argv, "help"):
        print(command_help(argv[0]) if argv[0] in COMMANDS else overview(), end="")
        return 0
    if has_flag(argv, "version"):
        from ..api.tracing import version

        print(version())
        return 0
    find_command(argv)
    if argv[0] == "check":
        from .check.command import run_check

        return run_check(argv)
    if argv[0] == "soak":
        from .soak.command import run_soak

        return run_soak(parse_flags(argv))
    if argv[0] == "capture":
        from .capture.command import run_capture

        return run_capture(parse_flags(argv))
    if argv[0] == "train":
        from .train.command import run_train

        return run_train(parse_flags(argv))
    if argv[0] == "bench":
        from .bench.command import run_bench

        return run_bench(parse_flags(argv))
    from .launch import checked_launch
    from .serve import serve_here

    serve_here(checked_launch(argv))
    return 0
