"""The bytes of jobs: for each, its program, and files of inputs and of results at offsets that the database holds."""

import errno
import fcntl
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from convserve.core.errors import StorageError
from convserve.core.units import format_bytes
from convserve.server.common import files
from convserve.server.programs.store import StoredProgram

FORMAT_VERSION = 1
# A file of inputs or results is this header, and then little-endian tensors with nothing between them.
_HEADER_BYTES = 64
_HEADER = re.compile(rb"convserve spool (\d+)\n\0+")
# Left to the database and the algorithm cache, so that jobs can finish on a disk that is full.
_HEADROOM_BYTES = 64 * 2**20
# Less than one transaction may need.
_FULL_DISK_BYTES = 2**16
INPUTS, RESULTS, PROGRAM = "inputs", "results", "program"
_PARTS = (INPUTS, RESULTS, PROGRAM)


class DamageError(StorageError):
    """A job's data is damaged for good, so the job cannot go on."""


def _write_header() -> bytes:
    return f"convserve spool {FORMAT_VERSION}\n".encode().ljust(_HEADER_BYTES, b"\0")


def _check_header(header: bytes) -> None:
    if len(header) < _HEADER_BYTES or not (match := _HEADER.fullmatch(header)):
        raise DamageError("a file of the job is damaged on the server's disk")
    if int(match[1]) != FORMAT_VERSION:
        # Not a DamageError, so that the job is left for a version that can read it.
        raise StorageError(f"a file of the job has format {int(match[1])}, and this version reads {FORMAT_VERSION}")


class SpoolFile:
    def __init__(self, path: Path, create: bool, writable: bool) -> None:
        flags, mode = (os.O_RDWR, "r+b") if writable else (os.O_RDONLY, "rb")
        self._file = open(os.open(path, flags | os.O_CREAT if create else flags, 0o600), mode, buffering=0)  # noqa: SIM115
        try:
            header = os.pread(self._file.fileno(), _HEADER_BYTES, 0)
            if create and not header.strip(b"\0"):
                self.write(-_HEADER_BYTES, memoryview(_write_header()))
            else:
                _check_header(header)
        except BaseException:
            self.close()
            raise

    def try_lock(self) -> bool:
        """Takes a lock that lasts until the file is closed."""
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def reserve(self, offset: int, nbytes: int) -> None:
        """Allocates disk space, so that a full disk shows now and not once the job has been acknowledged."""
        try:
            if nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), _HEADER_BYTES + offset, nbytes)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise

    def truncate(self, length: int) -> None:
        # Even a truncation that changes nothing may wait for a sync that is under way.
        if os.fstat(self._file.fileno()).st_size != _HEADER_BYTES + length:
            self._file.truncate(_HEADER_BYTES + length)

    def write(self, offset: int, data: memoryview) -> None:
        while data.nbytes:
            count = os.pwrite(self._file.fileno(), data, _HEADER_BYTES + offset)
            offset, data = offset + count, data[count:]

    def read(self, offset: int, into: memoryview) -> None:
        """What the file lacks reads as zeros, which a checksum then tells."""
        while into.nbytes and (count := os.preadv(self._file.fileno(), [into], _HEADER_BYTES + offset)):
            offset, into = offset + count, into[count:]
        if into.nbytes:
            into[:] = bytes(into.nbytes)

    def sync(self) -> None:
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Spool:
    def __init__(self, folder: Path) -> None:
        self._path = folder.absolute() / "spool"

    def open(self, job_id: str, part: str, create: bool = False, writable: bool = True) -> SpoolFile:
        if create:
            files.make_folder(self._path)
        try:
            return SpoolFile(self._path / f"{job_id}.{part}", create, writable)
        except FileNotFoundError:
            raise DamageError("a file of the job is missing on the server's disk") from None

    def keep_program(self, job_id: str, source: Path) -> None:
        """Gives the job its own copy of the program. On one file system that is a hard link."""
        path = self._path / f"{job_id}.{PROGRAM}"
        path.unlink(missing_ok=True)
        try:
            os.link(source, path)
        except OSError:
            with open(source, "rb") as original, open(path, "wb") as copy:
                shutil.copyfileobj(original, copy)
                copy.flush()
                os.fsync(copy)

    def program(self, job_id: str) -> StoredProgram:
        try:
            return StoredProgram.read(self._path / f"{job_id}.{PROGRAM}")
        except (FileNotFoundError, StorageError):
            raise DamageError("the job's program is missing or damaged on the server's disk") from None

    def program_bytes(self, job_id: str) -> int:
        with suppress(FileNotFoundError):
            return (self._path / f"{job_id}.{PROGRAM}").stat().st_size
        return 0

    def require_room(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._path).free
        if nbytes + _HEADROOM_BYTES > free:
            raise StorageError(
                f"the server's disk is full: these items and their results take {format_bytes(nbytes)}, and it has "
                f"{format_bytes(max(free - _HEADROOM_BYTES, 0))} to spare"
            )

    def obstacle(self) -> str:
        """Why nothing can be written here, if that is so. The database then cannot record it either."""
        with suppress(FileNotFoundError):
            if shutil.disk_usage(self._path).free < _FULL_DISK_BYTES:
                return "the server's disk is full"
            if not os.access(self._path, os.W_OK):
                return "the server's job folder is read-only"
        return ""

    def sync_names(self) -> None:
        for folder in (self._path, self._path.parent, self._path.parent.parent):
            files.sync_folder(folder)

    def job_ids(self) -> set[str]:
        return {path.stem for part in _PARTS for path in self._path.glob(f"*.{part}")}

    def paths(self, job_id: str, *parts: str) -> list[Path]:
        """The paths of those of the job's files that exist."""
        return [path for part in parts or _PARTS if (path := self._path / f"{job_id}.{part}").exists()]

    def last_written(self, job_id: str) -> float:
        """When the job's results were last written, in seconds since 1970, or 0 if it has none."""
        with suppress(FileNotFoundError):
            return (self._path / f"{job_id}.{RESULTS}").stat().st_mtime
        return 0.0

    def has_only_results(self, job_id: str) -> bool:
        """The inputs are made first and removed when a job ends, so such a job has ended, whatever its row says."""
        return bool(self.paths(job_id, RESULTS)) and not self.paths(job_id, INPUTS)

    def remove(self, job_id: str, *parts: str) -> None:
        for part in parts or _PARTS:
            (self._path / f"{job_id}.{part}").unlink(missing_ok=True)
