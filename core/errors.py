"""Errors that mean the same on both ends. `reason` and `code` are what crosses the wire."""


class ConvError(Exception):
    """The base of every convserve error. Raised as itself for a fault in the server."""

    reason = "INTERNAL"
    code = "INTERNAL"
    # Names the request in the server's log, if the server refused it.
    request_id: str | None = None


class InvalidArgumentError(ConvError, ValueError):
    """An argument was refused."""

    reason = code = "INVALID_ARGUMENT"


class NoAlgorithmError(ConvError, ValueError):
    """The problem is valid, but no algorithm of this engine solves it within the policy."""

    reason = "NO_ALGORITHM"
    code = "FAILED_PRECONDITION"


class TensorNotFoundError(ConvError, LookupError):
    """A resident tensor was freed, outlived its lease or belongs to another identity."""

    reason = "TENSOR_NOT_FOUND"
    code = "NOT_FOUND"


class TensorLostError(TensorNotFoundError):
    """A resident tensor ended with the worker or the server that held it."""

    reason = "TENSOR_LOST"


class TooLargeError(ConvError):
    """The request needs more than a limit or the device allows."""

    reason = "TOO_LARGE"
    code = "RESOURCE_EXHAUSTED"


class OverloadedError(ConvError):
    """The server is too busy now; the same request may succeed later."""

    reason = "OVERLOADED"
    code = "RESOURCE_EXHAUSTED"


class DeadlineExceededError(ConvError, TimeoutError):
    """The call outlasted its timeout."""

    reason = code = "DEADLINE_EXCEEDED"


class CancelledError(ConvError):
    """The call was abandoned, or its client was closed."""

    reason = code = "CANCELLED"


class UnavailableError(ConvError, ConnectionError):
    """The server cannot be reached or started, or it is stopping."""

    reason = code = "UNAVAILABLE"


class UnauthenticatedError(ConvError, PermissionError):
    """The server wants a token, and was given none that it knows."""

    reason = code = "UNAUTHENTICATED"


class JobNotFoundError(ConvError, LookupError):
    """A job was deleted, has expired or belongs to another identity."""

    reason = "JOB_NOT_FOUND"
    code = "NOT_FOUND"


class ProgramNotFoundError(ConvError, LookupError):
    """No program has this name, or it has been replaced by another than the one asked for."""

    reason = "PROGRAM_NOT_FOUND"
    code = "NOT_FOUND"


class PermissionDeniedError(ConvError, PermissionError):
    """A program belongs to another identity, which alone may replace or remove it."""

    reason = code = "PERMISSION_DENIED"


class StorageError(ConvError):
    """The server's folder of jobs or of programs is full, cannot be written, or is damaged."""

    reason = "STORAGE"
    code = "FAILED_PRECONDITION"


ERRORS: tuple[type[ConvError], ...] = (ConvError, *ConvError.__subclasses__(), TensorLostError)
_BY_REASON = {kind.reason: kind for kind in ERRORS}


def error_for(reason: str, message: str, request_id: str = "") -> ConvError:
    error = _BY_REASON.get(reason, ConvError)(message)
    error.request_id = request_id or None
    return error
