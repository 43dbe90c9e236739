"""Decodes a batch job's results, and verifies their checksums."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convserve.client.calls.arrays import bytes_of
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


def read_results(frames: Iterator[bytes], omit_data: bool) -> tuple[pb.Results, list[ItemResult]]:
    header = pb.ResultsFrame.FromString(next(frames, b"")).results
    results = [_decode_result(result, omit_data) for result in header.results]
    assembler = Assembler(bytes_of(each.array) for each in results if each.array is not None)
    for data in frames:
        decoded = decode_frame(data)
        assembler.write(decoded[2] if decoded else memoryview(pb.ResultsFrame.FromString(data).chunk))
    if assembler.missing or not header.HasField("job"):
        raise UnavailableError("the server's reply was cut short")
    for index, each in enumerate(results):
        if each.array is not None and zlib.crc32(bytes_of(each.array)) != each.checksum:
            error = StorageError(f"{each.name}: its result is damaged on the server's disk")
            results[index] = each._replace(spec=None, array=None, error=error)
    return header, results


def _decode_result(result: pb.JobResult, omit_data: bool) -> ItemResult:
    if result.HasField("error"):
        subject = f"item {result.item}" if result.name in ("", str(result.item)) else result.name
        error = error_for(result.error.reason, f"{subject}: {result.error.message}")
        return ItemResult(result.item, result.name, None, 0, None, error, result.note)
    spec = TensorSpec(DTYPES.require("dtype", result.tensor.dtype), tuple(result.tensor.shape))
    array = None if omit_data else np.empty(spec.shape, spec.dtype.numpy)
    return ItemResult(result.item, result.name, spec, result.tensor.checksum, array, None, result.note)
