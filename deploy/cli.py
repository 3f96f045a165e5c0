"""The `outrider` command."""

import signal
import sys

from ..models.errors import StartupError
from .flags import parse_flags


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_soak = sys.argv[1:2] == ["soak"]
    try:
        given = parse_flags(sys.argv[1:])
        if is_soak:
            from .soak.command import run_soak

            sys.exit(run_soak(given))
        from .standalone import serve_here

        serve_here(given)
    except StartupError as error:
        print(f"outrider: {error}", file=sys.stderr)
        # A soak's 1 says that the server is at fault.
        sys.exit(2 if is_soak else 1)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
