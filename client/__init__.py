"""The convserve SDK."""

from convserve.client.aio import AsyncClient, connect_async
from convserve.client.api import Client, connect, output_shape
from convserve.client.launch import local
from convserve.client.resident import RemoteTensor
from convserve.client.results import Candidate, Info, Stats
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    NoAlgorithmError,
    OverloadedError,
    TensorLostError,
    TensorNotFoundError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)

__all__ = [
    "AsyncClient",
    "CancelledError",
    "Candidate",
    "Client",
    "ConvError",
    "DeadlineExceededError",
    "Info",
    "InvalidArgumentError",
    "NoAlgorithmError",
    "OverloadedError",
    "RemoteTensor",
    "Stats",
    "TensorLostError",
    "TensorNotFoundError",
    "TooLargeError",
    "UnauthenticatedError",
    "UnavailableError",
    "connect",
    "connect_async",
    "local",
    "output_shape",
]
