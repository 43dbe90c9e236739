"""What the server reports. Later versions may add fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

_Report = TypeVar("_Report", "Stats", "Candidate", "Info", "JobStatus", "ProgramInfo")


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How one result was computed."""

    # "forward", "dgrad", "wgrad", "conv_transpose", "softmax" or "program"; from `backward`, "dx", "dw" or "db".
    op: str
    algorithm: str
    algorithm_id: str
    cache_hit: bool
    queue_seconds: float
    tuning_seconds: float
    # Between the server's host memory and its device. The network is not included.
    transfer_seconds: float
    compute_seconds: float
    # The request's id in the server's log.
    request_id: str
    # The number of the server's device that ran the call.
    device: int
    # How the call travelled: "cuda_ipc", "shared_memory", "tcp", "grpc" or "embedded".
    transport: str = "grpc"
    # For a program, the samples that ran together, other callers' included. 0 if it is never batched.
    batch_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One algorithm in a ranking. Pass it as `algo=` to pin it."""

    algorithm: str
    algorithm_id: str
    seconds: float | None
    workspace_bytes: int | None
    # The relative error against float64, at sampled outputs.
    error: float | None
    notes: tuple[str, ...]
    # Why the algorithm was rejected, or None if it is usable.
    rejection: str | None
    # Whether calls with the same options use this algorithm.
    chosen: bool
    # `seconds` and `chosen`, for calls that keep their result or whose x or dy is resident.
    resident_seconds: float | None
    chosen_for_resident: bool


@dataclass(frozen=True, kw_only=True)
class Info:
    engine: str
    engine_reason: str
    device: str
    device_memory_bytes: int
    versions: Mapping[str, str]
    limits: Mapping[str, float]
    resident_bytes: int
    restarts: int
    devices: tuple[int, ...]
    serving_devices: tuple[int, ...]
    # This client's identity on the server; empty if the server authenticates nobody.
    identity: str


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    id: str
    key: str
    label: str
    # "forward", "dgrad", "wgrad" or "program".
    op: str
    # For a program's job: the program's name, and the digest of the version that the job runs.
    program: str | None
    program_digest: str | None
    sum: bool
    # "uploading" or "running"; then "done", "cancelled" or "failed".
    state: str
    items: int
    # How many items have succeeded or failed, counted from the first.
    finished: int
    # How many items have failed, including later ones that were refused on upload.
    failed: int
    first_failure: str | None
    # What blocks the job for now, such as a full disk; or why the job has failed.
    obstacle: str | None
    stored_bytes: int
    # In seconds since 1970. A running job does not expire.
    created: float
    expires: float | None


@dataclass(frozen=True, kw_only=True)
class ProgramInfo:
    name: str
    version: int
    # Equal for programs with the same graph, weights and settings.
    digest: str
    # The identity that may replace or remove it.
    owner: str
    # When this version was loaded, in seconds since 1970.
    created: float
    dtype: str
    # Shapes by name, in order. -1 stands for a size that depends on the call.
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Mapping[str, tuple[int, ...]]
    weight_bytes: int
    precision: str
    deterministic: bool
    tuning: str
    workspace_limit: int | None
    # By name. A tensor's dtype may differ from the program's, as for uint8 pixels or int64 labels.
    input_dtypes: Mapping[str, str] = field(default_factory=dict)
    output_dtypes: Mapping[str, str] = field(default_factory=dict)
    max_batch: int = 1


def from_message(kind: type[_Report], message: Any, **overrides: Any) -> _Report:
    """Builds a report from the message's fields of the same names. An absent optional field becomes None."""

    def read(name: str) -> Any:
        absent = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
        return None if absent else getattr(message, name)

    return kind(**{each.name: read(each.name) for each in fields(kind) if each.name not in overrides}, **overrides)
