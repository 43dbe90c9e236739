"""Errors that several of the server's processes raise or catch. `core/errors.py` has those that clients see."""

from convserve.core.errors import NoAlgorithmError, TooLargeError


class StartupError(Exception):
    """The server cannot start as it is set up. The message gives the cause and the cure."""


class SuspendedError(NoAlgorithmError):
    """A problem is refused for now because workers died while they ran it, though it may not be at fault."""


class DeviceFullError(TooLargeError):
    """The device's memory is short at the moment. Unlike a limit, that may pass."""


def cannot_listen(flag: str, address: str) -> str:
    return f"cannot listen on {address}: it is in use, or not an address of this machine. Choose another {flag}"
