"""A program's file: the format's line, the weights, a header in JSON, and a trailer.

The header comes last because its digest is known only once the weights have arrived.
"""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from convserve.core.dtypes import Array, DType
from convserve.core.errors import StorageError
from convserve.core.graph import Graph, Input, Node, Operator, Output
from convserve.core.options import PaddingMode, Policy, Precision, Tuning

_NAME, _VERSION = b"convserve program ", 1
PREAMBLE = (_NAME + b"%d\n" % _VERSION).ljust(64, b"\0")
# The header's length, its CRC-32, and that of the weights.
_TRAILER = struct.Struct("<III")
_CHOICES: dict[str, Any] = {"operator": Operator, "padding": PaddingMode, "precision": Precision, "tuning": Tuning}
_DAMAGED = "the program's file is damaged on the server's disk; load the program again"


class DamagedProgramError(StorageError):
    pass


@dataclass(frozen=True, eq=False)
class Header:
    name: str
    owner: str
    version: int
    created: float
    digest: str
    graph: Graph
    policy: Policy

    def serialised(self, weights_checksum: int) -> bytes:
        """What follows the weights."""
        text = json.dumps(self, default=_without_defaults).encode()
        return text + _TRAILER.pack(len(text), zlib.crc32(text), weights_checksum)


def start_digest(graph: Graph, policy: Policy) -> "hashlib._Hash":
    """It is still to be given the weights."""
    return hashlib.sha256(json.dumps([graph, policy], default=_without_defaults, sort_keys=True).encode())


def _without_defaults(value: Any) -> dict[str, Any]:
    """So that a field which is added later changes neither the digest nor the file of a program without it."""
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: each for field, each in given if each != field.default}


def file_identity(status: os.stat_result) -> tuple[int, ...]:
    """A file is never changed once it has its name."""
    return status.st_ino, status.st_mtime_ns, status.st_size


class ProgramFile:
    """It stays whole while it is open, whatever takes its name."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            self.identity = file_identity(os.fstat(self._file.fileno()))
            self.header, self._checksum = _read_header(self._file)
        except BaseException:
            self._file.close()
            raise

    def weights(self) -> Iterator[Array]:
        """Raises after the last if any was damaged."""
        self._file.seek(len(PREAMBLE))
        checksum = 0
        for spec in self.header.graph.weights:
            data = self._file.read(spec.nbytes)
            if len(data) != spec.nbytes:
                raise DamagedProgramError(_DAMAGED)
            checksum = zlib.crc32(data, checksum)
            yield np.frombuffer(data, spec.dtype.numpy).reshape(spec.shape)
        if checksum != self._checksum:
            raise DamagedProgramError(_DAMAGED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _read_header(file: IO[bytes]) -> tuple[Header, int]:
    preamble = file.read(len(PREAMBLE))
    version = preamble.removeprefix(_NAME).partition(b"\n")[0]
    if preamble.startswith(_NAME) and version.isdigit() and int(version) > _VERSION:
        raise StorageError(f"the program is stored in format {int(version)}, which needs a later version of convserve")
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    if preamble != PREAMBLE or end < len(PREAMBLE):
        raise DamagedProgramError(_DAMAGED)
    file.seek(end)
    length, checksum, weights_checksum = _TRAILER.unpack(file.read())
    file.seek(max(end - length, 0))
    if not length or zlib.crc32(text := file.read(length)) != checksum:
        raise DamagedProgramError(_DAMAGED)
    try:
        given = json.loads(text)
        header = Header(**given | {"graph": _graph(**given["graph"]), "policy": Policy(**_typed(given["policy"]))})
    except (TypeError, ValueError) as error:
        raise StorageError(f"the program needs a later version of convserve: {error}") from None
    return header, weights_checksum


def _graph(dtype: str, inputs: Any, nodes: Any, outputs: Any) -> Graph:
    return Graph(
        DType(dtype),
        tuple(Input(*each) for each in inputs),
        tuple(Node(**_typed(each)) for each in nodes),
        tuple(Output(*each) for each in outputs),
    )


def _typed(given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else _CHOICES[name](value) if name in _CHOICES else value
        for name, value in given.items()
    }
