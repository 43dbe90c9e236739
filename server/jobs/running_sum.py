"""The running sum of a job's results, in float64.

The results file has the final sum and then two slots. A checkpoint goes to the slot that the database does not name, so
the database's count of finished items and the sum that it names always agree.
"""

import zlib
from typing import Any

import numpy as np

from convserve.core.dtypes import Array
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.jobs.items import running_sum, spec_of
from convserve.server.jobs.records import JobRow
from convserve.server.jobs.spool import DamageError, SpoolFile


class RunningSum:
    def __init__(self, job: JobRow, file: SpoolFile) -> None:
        self._file = file
        self._tensor = pb.JobTensor.FromString(job.sum or b"")
        self._spec = spec_of(self._tensor)
        self._slot = job.sum_slot
        self.total: Array = np.zeros(self._spec.size, running_sum(self._spec).dtype.numpy)
        if self._slot is not None:
            file.read(self._offset(self._slot), _bytes(self.total))
            if zlib.crc32(_bytes(self.total)) != job.slot_checksum:
                raise DamageError("the job's running sum is damaged on the server's disk")

    def add(self, part: Array) -> None:
        with np.errstate(all="ignore"):
            self.total += part

    def save(self, total: Array, is_final: bool) -> dict[str, Any]:
        """Returns the changes to the job's row, which must be stored before the next call."""
        self._slot = 0 if self._slot else 1
        self._file.write(self._offset(self._slot), _bytes(total))
        changes: dict[str, Any] = {"sum_slot": self._slot, "slot_checksum": zlib.crc32(_bytes(total))}
        if is_final:
            with np.errstate(over="ignore"):
                rounded = _bytes(total.astype(self._spec.dtype.numpy))
            self._file.write(0, rounded)
            self._tensor.checksum = zlib.crc32(rounded)
            changes["sum"] = self._tensor.SerializeToString()
        return changes

    def _offset(self, slot: int) -> int:
        return self._spec.nbytes + slot * self.total.nbytes


def _bytes(array: Array) -> memoryview:
    return array.view(np.uint8).data
