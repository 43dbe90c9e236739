"""What any of the server's processes does to itself: take a name, and exit."""

import ctypes
import logging
import os
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def name_process(role: str) -> None:
    """Sets the name that ps and top show, of at most 15 characters."""
    _prctl(_PR_SET_NAME, f"convserve-{role}".encode())


def exit_now(status: int = 0) -> NoReturn:
    """A normal exit would wait for threads, or for a lost device, and in a fork would run the parent's clean-up."""
    logging.shutdown()
    os._exit(status)


def die_with_parent() -> None:
    """SIGKILL ends even a process that is stopped, or stuck in a driver."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _prctl(option: int, argument: object) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, argument, 0, 0, 0)
