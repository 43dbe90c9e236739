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
    TensorNotFoundError,
    TooLargeError,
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
    "TensorNotFoundError",
    "TooLargeError",
    "UnavailableError",
    "connect",
    "connect_async",
    "local",
    "output_shape",
]
