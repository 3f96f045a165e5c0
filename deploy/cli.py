"""The `outrider` command."""

import signal
import sys

from ..models.errors import StartupError
from .exit_codes import COULD_NOT_RUN, INTERRUPTED
from .flags import parse_flags


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = sys.argv[1] if sys.argv[1:] else ""
    try:
        given = parse_flags(sys.argv[1:])
        if command == "soak":
            from .soak.command import run_soak

            sys.exit(run_soak(given))
        if command == "capture":
            from .capture.command import run_capture

            sys.exit(run_capture(given))
        if command == "bench":
            from .bench.command import run_bench

            sys.exit(run_bench(given))
        from .standalone import serve_here

        serve_here(given)
    except StartupError as error:
        print(f"outrider: {error}", file=sys.stderr)
        sys.exit(1 if command == "serve" else COULD_NOT_RUN)
    except KeyboardInterrupt:
        if command in ("capture", "bench"):
            sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
