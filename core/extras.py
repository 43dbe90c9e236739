"""The optional parts of the installation."""

import shlex
import sys


def install_command(extra: str) -> str:
    """For this very Python. convserve itself is there already, so pip adds only what the extra needs."""
    return f'{shlex.quote(sys.executable)} -m pip install "convserve[{extra}]"'
