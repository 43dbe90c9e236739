"""The convserve SDK. Each of its layers imports only from those to its right:

dask, signal, torch > aio, local_server > api > jobs, onnx > programs > routing > transport > calls > gpu > common
"""

from convserve.client.aio import AsyncClient, AsyncJob, AsyncProgram, connect_async
from convserve.client.api import Client, connect, embedded, output_shape
from convserve.client.calls.remote_tensor import RemoteTensor
from convserve.client.common.results import Candidate, Info, JobStatus, ProgramInfo, Stats
from convserve.client.jobs.job import Job, JobFailure
from convserve.client.local_server import local
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.client.programs.program import Program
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
    "embedded",
    "local",
    "output_shape",
]
