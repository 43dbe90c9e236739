"""The convserve SDK."""

from convserve.client.aio import AsyncClient, AsyncJob, AsyncProgram, connect_async
from convserve.client.api import Client, connect, output_shape
from convserve.client.graph import Graph, GraphTensor
from convserve.client.jobs import Job, JobFailure
from convserve.client.launch import local
from convserve.client.programs import Program
from convserve.client.resident import RemoteTensor
from convserve.client.results import Candidate, Info, JobStatus, ProgramInfo, Stats
from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    JobNotFoundError,
    NoAlgorithmError,
    OverloadedError,
    PermissionDeniedError,
    ProgramNotFoundError,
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
    "AsyncProgram",
    "CancelledError",
    "Candidate",
    "Client",
    "ConvError",
    "DeadlineExceededError",
    "Graph",
    "GraphTensor",
    "Info",
    "InvalidArgumentError",
    "Job",
    "JobFailure",
    "JobNotFoundError",
    "JobStatus",
    "NoAlgorithmError",
    "OverloadedError",
    "PermissionDeniedError",
    "Program",
    "ProgramInfo",
    "ProgramNotFoundError",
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
