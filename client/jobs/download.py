"""Decodes a batch job's results, and verifies their checksums."""

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convserve.client.calls.arrays import copy_into
from convserve.client.common.helper_threads import in_parallel
from convserve.client.jobs.buffers import Buffer
from convserve.client.jobs.items import threads_for
from convserve.core.chunks import Assembler, decode_frame
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import ConvError, StorageError, UnavailableError, error_for
from convserve.core.messages import DTYPES
from convserve.protos.v1 import convserve_pb2 as pb


class ItemResult(NamedTuple):
    item: int
    name: str
    # If the item failed, `spec` and `array` are None. `array` is None too if the request left the data out.
    spec: TensorSpec | None
    checksum: int
    array: Array | None
    error: ConvError | None
    note: str


class Page:
    """The reply to one FetchResults."""

    def __init__(self, frames: Iterator[bytes], omit_data: bool, buffer: Buffer | None) -> None:
        self.header, self.buffer = pb.ResultsFrame.FromString(next(frames, b"")).results, buffer
        self._results = [_decode_result(result, omit_data) for result in self.header.results]
        self._targets = {
            index: each.array.reshape(-1).view(np.uint8)
            for index, each in enumerate(self._results)
            if each.array is not None
        }
        self.nbytes = sum(target.size for target in self._targets.values())
        self._shared = buffer.bytes if buffer and self.header.in_buffer else None
        assembler = Assembler(target.data for target in self._targets.values() if self._shared is None)
        for data in frames:
            decoded = decode_frame(data)
            assembler.write(decoded[2] if decoded else memoryview(pb.ResultsFrame.FromString(data).chunk))
        if assembler.missing or not self.header.HasField("job"):
            raise UnavailableError("the server's reply was cut short")

    def take_results(self) -> list[ItemResult]:
        """Copies them out of any buffer, and verifies them. The next call overlaps this step."""
        starts = itertools.accumulate((target.size for target in self._targets.values()), initial=0)
        in_parallel(self._finish, list(zip(self._targets, starts, strict=False)), threads_for(self.nbytes))
        results, self._results, self._targets = self._results, [], {}
        return results

    def _finish(self, place: tuple[int, int]) -> None:
        index, start = place
        target, result = self._targets[index], self._results[index]
        if self._shared is not None:
            copy_into(target, self._shared[start : start + target.size])
        if zlib.crc32(target.data) != result.checksum:
            error = StorageError(f"{result.name}: its result is damaged on the server's disk")
            self._results[index] = result._replace(spec=None, array=None, error=error)


def _decode_result(result: pb.JobResult, omit_data: bool) -> ItemResult:
    if result.HasField("error"):
        subject = f"item {result.item}" if result.name in ("", str(result.item)) else result.name
        error = error_for(result.error.reason, f"{subject}: {result.error.message}")
        return ItemResult(result.item, result.name, None, 0, None, error, result.note)
    spec = TensorSpec(DTYPES.require("dtype", result.tensor.dtype), tuple(result.tensor.shape))
    array = None if omit_data else np.empty(spec.shape, spec.dtype.numpy)
    return ItemResult(result.item, result.name, spec, result.tensor.checksum, array, None, result.note)
