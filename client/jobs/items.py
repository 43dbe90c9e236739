"""The arguments of `submit`, as a job's spec and items. Nothing here does any I/O on the server."""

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
from convserve.core.dtypes import Array, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.messages import DTYPES, JOB_TENSORS
from convserve.core.options import parse_ints
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

PROGRAM = "program"
# Of each kind of job, in order.
ARGUMENTS: dict[str, tuple[str, ...]] = {
    PROGRAM: ("x",),
    Direction.FORWARD: ("x", "w", "bias"),
    Direction.DGRAD: ("dy", "w", "x_shape", "bias"),
    Direction.WGRAD: ("dy", "x", "w_shape"),
}
_LONGEST_NAME, _LONGEST_FAILURE = 1024, 4096


@dataclass(frozen=True)
class Named:
    """An item whose arguments are known by name, and are not changed later."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    failure: str = ""


class Packed(NamedTuple):
    header: pb.JobItem
    # In the order of their chunks.
    arrays: list[Array]


def shared_arguments(kind: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those after the first, of which the items may have some. So a shape is told by its type, not its place."""
    names = ARGUMENTS[kind][1:]
    tensors, shapes = ([name for name in names if name.endswith("_shape") == is_shape] for is_shape in (False, True))
    given = {name: keywords[name] for name in (*JOB_TENSORS, "x_shape", "w_shape") if keywords.get(name) is not None}
    for value in positional:
        is_shape = isinstance(value, tuple | list) and all(isinstance(each, Integral) for each in value)
        free = shapes if is_shape and shapes else tensors
        if not free or (value is not None and free[0] in given):
            raise InvalidArgumentError(
                f"after the items, {kind} takes {', '.join(names) or 'nothing'}, each at most once"
            )
        if (name := free.pop(0)) and value is not None:
            given[name] = value
    if given and kind == PROGRAM:
        raise InvalidArgumentError(f"{min(given)} has no meaning for a program's job")
    if misplaced := given.keys() - set(names):
        raise InvalidArgumentError(f"{kind} cannot share {min(misplaced)}; it can share {', '.join(names)}")
    return given


def pack_items(kind: str, items: Any) -> Iterator[Packed]:
    """An item that cannot be sent becomes one that fails alone."""
    if isinstance(items, str | bytes | PathLike | RemoteTensor) or not isinstance(items, Iterable):
        raise InvalidArgumentError(
            f"items is {type(items).__name__}; give arrays, tuples of arguments, or a mapping from names to those. "
            "For files, use `convserve job submit`"
        )
    pairs = items.items() if isinstance(items, Mapping) else enumerate(items)
    # An iterator may fill one buffer again and again.
    must_copy = not isinstance(items, list | tuple | dict | np.ndarray)
    return (_pack_item(kind, str(name), item, must_copy) for name, item in pairs)


def pack(name: str, arguments: Mapping[str, Any], must_copy: bool = False) -> Packed:
    header, arrays = pb.JobItem(name=_shortened(name, _LONGEST_NAME)), []
    for shape in ("x_shape", "w_shape"):
        if arguments.get(shape) is not None:
            geometry.check_shape(shape, sizes := parse_ints(shape, arguments[shape]))
            getattr(header, shape).extend(sizes)
    for operand in JOB_TENSORS:
        if arguments.get(operand) is not None:
            given = arguments[operand]
            array = given.numpy() if isinstance(given, RemoteTensor) else as_array(operand, given)
            dtype, checksum = parse_dtype(f"the dtype of {operand}", array.dtype), 0
            geometry.check_shape(operand, array.shape)
            arrays.append(np.array(array, order="C") if must_copy else array)
            for chunk in chunks_of(arrays[-1]):
                checksum = zlib.crc32(chunk, checksum)
            tensor = pb.JobTensor(dtype=DTYPES.encode(dtype), shape=array.shape, checksum=checksum)
            getattr(header, operand).CopyFrom(tensor)
    return Packed(header, arrays)


def _pack_item(kind: str, name: str, item: Any, must_copy: bool) -> Packed:
    names = ARGUMENTS[kind]
    try:
        if isinstance(item, Named):
            name = item.name
            if item.failure:
                raise InvalidArgumentError(item.failure)
            return pack(name, item.arguments)
        given = item if isinstance(item, tuple) else (item,)
        if not 0 < len(given) <= len(names):
            raise InvalidArgumentError(f"the item is a tuple of {len(given)}, and {kind} takes {', '.join(names)}")
        return pack(name, dict(zip(names, given, strict=False)), must_copy)
    except InvalidArgumentError as error:
        failure = _shortened(str(error), _LONGEST_FAILURE)
        return Packed(pb.JobItem(name=_shortened(name, _LONGEST_NAME), failure=failure), [])


def _shortened(text: str, nbytes: int) -> str:
    """A file's name need not be valid UTF-8."""
    return text.encode(errors="backslashreplace")[:nbytes].decode(errors="ignore")
