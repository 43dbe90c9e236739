"""Turns the arguments of `submit` into a job's items, ready to upload."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from convserve.client.calls.arrays import as_array, chunks_of
from convserve.client.calls.remote_tensor import RemoteTensor
from convserve.core import geometry
from convserve.core.dtypes import Array, parse_dtype, parse_operand_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.messages import DTYPES, JOB_TENSORS
from convserve.core.options import parse_ints
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

PROGRAM = "program"
# The positional arguments of each kind of job.
ARGUMENTS: dict[str, tuple[str, ...]] = {
    PROGRAM: ("x",),
    Direction.FORWARD: ("x", "w", "bias"),
    Direction.DGRAD: ("dy", "w", "x_shape", "bias"),
    Direction.WGRAD: ("dy", "x", "w_shape"),
}
_MAX_NAME_BYTES, _MAX_FAILURE_BYTES = 1024, 4096
_BYTES_PER_THREAD, _MAX_THREADS = 2 * 2**20, 4


@dataclass(frozen=True)
class NamedItem:
    """An item whose arguments are given by name. They must not change later, because they are not copied."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    failure: str = ""
    note: str = ""


class PackedItem(NamedTuple):
    header: pb.JobItem
    # In the order of their chunks.
    arrays: list[Array]

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays])


def shared_arguments(op: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that all items share. Any may be left to the items, so a shape is told by type, not position."""
    names = ARGUMENTS[op][1:]
    tensors = [name for name in names if not name.endswith("_shape")]
    shapes = [name for name in names if name.endswith("_shape")]
    given = {name: keywords[name] for name in (*JOB_TENSORS, "x_shape", "w_shape") if keywords.get(name) is not None}
    for value in positional:
        is_shape = isinstance(value, tuple | list) and all(isinstance(each, Integral) for each in value)
        unfilled = shapes if is_shape and shapes else tensors
        if not unfilled or (value is not None and unfilled[0] in given):
            raise InvalidArgumentError(
                f"after the items, {op} takes {', '.join(names) or 'nothing'}, each at most once"
            )
        name = unfilled.pop(0)
        if value is not None:
            given[name] = value
    if given and op == PROGRAM:
        raise InvalidArgumentError(f"{min(given)} has no meaning for a program's job")
    if misplaced := given.keys() - set(names):
        raise InvalidArgumentError(f"{op} cannot share {min(misplaced)}; it can share {', '.join(names)}")
    return given


def pack_items(op: str, items: Any) -> Iterator[PackedItem]:
    """An invalid item is packed as a failure, so that the rest of the job still runs."""
    if isinstance(items, str | bytes | PathLike | RemoteTensor) or not isinstance(items, Iterable):
        raise InvalidArgumentError(
            f"items is {type(items).__name__}; give arrays, tuples of arguments, or a mapping from names to those. "
            "For files, use `convserve job submit`"
        )
    pairs = items.items() if isinstance(items, Mapping) else enumerate(items)
    # An iterator may reuse one buffer for every item.
    must_copy = not isinstance(items, list | tuple | dict | np.ndarray)
    return (_pack_item(op, str(name), item, must_copy) for name, item in pairs)


def pack(name: str, arguments: Mapping[str, Any], must_copy: bool = False, op: str = "") -> PackedItem:
    parse = parse_dtype if op == PROGRAM else parse_operand_dtype
    header, arrays = pb.JobItem(name=_truncate(name, _MAX_NAME_BYTES)), []
    for shape in ("x_shape", "w_shape"):
        if arguments.get(shape) is not None:
            geometry.check_shape(shape, sizes := parse_ints(shape, arguments[shape]))
            getattr(header, shape).extend(sizes)
    for operand in JOB_TENSORS:
        if arguments.get(operand) is not None:
            given = arguments[operand]
            array = given.numpy() if isinstance(given, RemoteTensor) else as_array(operand, given)
            dtype = parse(f"the dtype of {operand}", array.dtype)
            geometry.check_shape(operand, array.shape)
            arrays.append(np.array(array, order="C") if must_copy else array)
            getattr(header, operand).CopyFrom(pb.JobTensor(dtype=DTYPES.encode(dtype), shape=array.shape))
    return PackedItem(header, arrays)


def with_checksums(item: PackedItem) -> PackedItem:
    """Completes the header. It is a step of its own, so that other threads can take it."""
    for operand, array in zip(filter(item.header.HasField, JOB_TENSORS), item.arrays, strict=True):
        getattr(item.header, operand).checksum = checksum_of(array)
    return item


def checksum_of(array: Array) -> int:
    checksum = 0
    for chunk in chunks_of(array):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def threads_for(nbytes: int) -> int:
    """How many threads are worth waking to copy and check that many bytes."""
    return min(nbytes // _BYTES_PER_THREAD, _MAX_THREADS)


def _pack_item(op: str, name: str, item: Any, must_copy: bool) -> PackedItem:
    names, note = ARGUMENTS[op], ""
    try:
        if isinstance(item, NamedItem):
            name, note = item.name, item.note
            if item.failure:
                raise InvalidArgumentError(item.failure)
            packed = pack(name, item.arguments, op=op)
            packed.header.note = note
            return packed
        given = item if isinstance(item, tuple) else (item,)
        if not 0 < len(given) <= len(names):
            raise InvalidArgumentError(f"the item is a tuple of {len(given)}, and {op} takes {', '.join(names)}")
        return pack(name, dict(zip(names, given, strict=False)), must_copy, op)
    except InvalidArgumentError as error:
        failure = _truncate(str(error), _MAX_FAILURE_BYTES)
        return PackedItem(pb.JobItem(name=_truncate(name, _MAX_NAME_BYTES), failure=failure, note=note), [])


def _truncate(text: str, nbytes: int) -> str:
    """Cuts the text to `nbytes` of UTF-8, after escaping the invalid bytes that a file's name may hold."""
    return text.encode(errors="backslashreplace")[:nbytes].decode(errors="ignore")
