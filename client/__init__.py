"""The convserve SDK."""

from convserve.client.aio import AsyncClient, AsyncJob, connect_async
from convserve.client.api import Client, connect, output_shape
from convserve.client.jobs import Job, JobFailure
from convserve.client.launch import local
from convserve.client.resident import RemoteTensor
from convserve.client.results import Candidate, Info, JobStatus, Stats
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    JobNotFoundError,
    NoAlgorithmError,
    OverloadedError,
    StorageError,
    TensorLostError,
    TensorNotFoundError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "CancelledError",
    "Candidate",
    "Client",
    "ConvError",
    "DeadlineExceededError",
    "Info",
    "InvalidArgumentError",
    "Job",
    "JobFailure",
    "JobNotFoundError",
    "JobStatus",
    "NoAlgorithmError",
    "OverloadedError",
    "RemoteTensor",
    "Stats",
    "StorageError",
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
