"""Jobs and items as values, and the functions that turn them into database rows and back.

Columns are named here one by one, so that changing a field of a value cannot change what is stored. SQLite has no
checksums of its own, so since format 2 each row has one.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from convserve.core.errors import StorageError
from convserve.core.messages import encode_error
from convserve.protos.v1 import convserve_pb2 as pb

# With their types, in the order in which the checksum takes them.
_JOB_COLUMNS: dict[str, Any] = {
    "id": str,
    "owner": str,
    "key": str,
    "spec": bytes,
    "created": float,
    "changed": float,
    "boot": str,
    "state": str,
    "items": int,
    "finished": int,
    "failed": int,
    "first_failure": str,
    "obstacle": str,
    "input_bytes": int,
    "result_bytes": int,
    "row_bytes": int,
    "charge": int,
    "sum": bytes | None,
    "sum_slot": int | None,
    "slot_checksum": int | None,
}
_ITEM_COLUMNS: dict[str, Any] = {
    "job": str,
    "number": int,
    "header": bytes,
    "result": bytes,
    "input_at": int,
    "result_at": int,
    "failed": int,
}


class State(StrEnum):
    UPLOADING = "uploading"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"


class JobRow(NamedTuple):
    id: str
    owner: str
    key: str
    # A JobSpec.
    spec: bytes
    created: float
    # When it last gained items, or ended.
    changed: float
    # The machine's boot id when the upload began. An upload is synced only at its end, so it cannot outlast a boot.
    boot: str
    state: str = State.UPLOADING
    items: int = 0
    finished: int = 0
    failed: int = 0
    first_failure: str = ""
    obstacle: str = ""
    # The lengths of its spool files. That of the inputs is 0 once they have been removed.
    input_bytes: int = 0
    result_bytes: int = 0
    # About what its items take in the database.
    row_bytes: int = 0
    # What the job counts against its owner's quota.
    charge: int = 0
    # For a job that sums: the JobTensor of its result, and which of two slots has the sum of the finished items.
    sum: bytes | None = None
    sum_slot: int | None = None
    slot_checksum: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in (State.UPLOADING, State.RUNNING)


class ItemRow(NamedTuple):
    job: str
    number: int
    # A JobItem, and a JobResult that lacks its checksum until the item has finished.
    header: bytes
    result: bytes
    input_at: int
    result_at: int
    failed: bool
    # Not stored. Set on a placeholder for a row that is damaged or missing.
    is_damaged: bool = False


def job_columns(version: int) -> str:
    """What to select for `read_job`."""
    return ", ".join([*_JOB_COLUMNS, "NULL" if version == 1 else "checksum"])


def item_columns(version: int) -> str:
    """What to select for `read_item`."""
    return ", ".join([*_ITEM_COLUMNS, "NULL" if version == 1 else "checksum"])


def write_job(job: JobRow) -> dict[str, Any]:
    return _with_checksum({name: getattr(job, name) for name in _JOB_COLUMNS})


def write_item(item: ItemRow) -> dict[str, Any]:
    return _with_checksum({name: getattr(item, name) for name in _ITEM_COLUMNS})


def read_job(row: Sequence[Any], version: int) -> JobRow | None:
    """None if it is damaged."""
    if (cells := _checked(_JOB_COLUMNS, row, version)) is None:
        return None
    job = JobRow(**cells)
    return job if version > 1 or _is_plausible(job) else None


def read_item(row: Sequence[Any], version: int) -> ItemRow | None:
    """None if it is damaged."""
    if (cells := _checked(_ITEM_COLUMNS, row, version)) is None:
        return None
    item = ItemRow(**cells)._replace(failed=bool(cells["failed"]))
    if version == 1:
        try:
            pb.JobItem.FromString(item.header)
            result = pb.JobResult.FromString(item.result)
        except DecodeError:
            return None
        if (result.item, result.HasField("error")) != (item.number, item.failed):
            return None
    return item


def damaged_job(job_id: str, owner: str, key: str, now: float) -> JobRow:
    """What takes the place of a damaged row: a failed job, which its owner can list and delete."""
    # Clients refuse a spec that has neither a direction nor a program.
    spec = pb.JobSpec(program="(unknown)").SerializeToString()
    obstacle = "its record is damaged in the server's job database; delete it, and submit it again"
    return JobRow(job_id, owner, key, spec, now, now, "", State.FAILED, obstacle=obstacle)


def damaged_item(job_id: str, number: int) -> ItemRow:
    error = encode_error(StorageError("its record is damaged in the server's job database"))
    result = pb.JobResult(item=number, error=error).SerializeToString()
    return ItemRow(job_id, number, b"", result, 0, 0, failed=True, is_damaged=True)


def _is_plausible(job: JobRow) -> bool:
    """All that can be checked without a checksum."""
    try:
        spec = pb.JobSpec.FromString(job.spec)
        pb.JobTensor.FromString(job.sum or b"")
    except DecodeError:
        return False
    has_work = spec.program or spec.direction in (pb.DIRECTION_FORWARD, pb.DIRECTION_DGRAD, pb.DIRECTION_WGRAD)
    return bool(has_work) and job.state in list(State) and 0 <= job.finished <= job.items and job.failed >= 0


def _checked(columns: Mapping[str, Any], row: Sequence[Any], version: int) -> dict[str, Any] | None:
    *values, checksum = row
    if not all(map(isinstance, values, columns.values())) or (version > 1 and checksum != _checksum(values)):
        return None
    return dict(zip(columns, values, strict=True))


def _with_checksum(cells: dict[str, Any]) -> dict[str, Any]:
    return cells | {"checksum": _checksum(cells.values())}


def _checksum(values: Iterable[str | bytes | float | None]) -> int:
    """The CRC-32 of each value after a letter for its type. Text and blobs have their length too."""
    parts = []
    for value in values:
        if isinstance(value, int):
            parts.append(struct.pack("<cq", b"i", value))
        elif isinstance(value, float):
            parts.append(struct.pack("<cd", b"f", value))
        elif value is None:
            parts.append(b"n")
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += (struct.pack("<cq", b"s", len(data)), data)
    return zlib.crc32(b"".join(parts))
