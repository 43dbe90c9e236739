"""A program's file: the format's line, the weights, a header in JSON, and a trailer.

The header comes last because its digest is known only once the weights have arrived.
"""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np

from convserve.core.dtypes import Array
from convserve.core.errors import StorageError
from convserve.server.programs.header import Header, read_header, write_header

_NAME, _VERSION = b"convserve program ", 1
PREAMBLE = (_NAME + b"%d\n" % _VERSION).ljust(64, b"\0")
# The header's length, its CRC-32, and that of the weights.
_TRAILER = struct.Struct("<III")
_DAMAGED = "the program's file is damaged on the server's disk; load the program again"


class DamagedProgramError(StorageError):
    pass


def file_ending(header: Header, weights_checksum: int) -> bytes:
    """The header and the trailer, which follow the weights."""
    text = write_header(header)
    return text + _TRAILER.pack(len(text), zlib.crc32(text), weights_checksum)


def file_stamp(status: os.stat_result) -> tuple[int, ...]:
    """Identifies a file's content, since a program's file is only ever replaced, never changed."""
    return status.st_ino, status.st_mtime_ns, status.st_size


class ProgramFile:
    """An open program file. It stays readable even if the program is replaced or removed meanwhile."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            self.stamp = file_stamp(os.fstat(self._file.fileno()))
            self.header, self._checksum = _read_header(self._file)
        except BaseException:
            self._file.close()
            raise

    def weights(self, part_bytes: int) -> Iterator[tuple[int, int, Array]]:
        """Yields each weight in parts, cut along its first axis: its number, the part's offset in it, and the part.

        The checksum covers them all, so damage may be raised only after the last.
        """
        checksum = 0
        # With a descriptor of its own, since it may outlast the task that opened the file.
        with open(os.dup(self._file.fileno()), "rb") as file:
            file.seek(len(PREAMBLE))
            for number, spec in enumerate(self.header.graph.weights):
                row_bytes = math.prod(spec.shape[1:]) * spec.dtype.itemsize or 1
                step = max(part_bytes // row_bytes, 1) * row_bytes
                for offset in range(0, spec.nbytes, step):
                    if len(data := file.read(wanted := min(step, spec.nbytes - offset))) != wanted:
                        raise DamagedProgramError(_DAMAGED)
                    checksum = zlib.crc32(data, checksum)
                    yield number, offset, np.frombuffer(data, spec.dtype.numpy).reshape(-1, *spec.shape[1:])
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
        return read_header(text), weights_checksum
    except (TypeError, ValueError, LookupError) as error:
        raise StorageError(f"the program needs a later version of convserve: {error}") from None
