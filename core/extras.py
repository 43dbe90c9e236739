"""The optional parts of the installation."""

import shlex
import sys


def install_command(extra: str) -> str:
    """The command that installs an extra into this Python. convserve is there already, so pip adds only the rest."""
    return f'{shlex.quote(sys.executable)} -m pip install "convserve[{extra}]"'
