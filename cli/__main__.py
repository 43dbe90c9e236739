"""The entry point."""

import signal
import sys


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during the imports prints no traceback.
        from convserve.cli.main import run_app

        run_app()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
