"""The bytes of jobs: for each, one file of inputs and one of results, at offsets that the store holds."""

import errno
import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from convserve.core.errors import StorageError
from convserve.core.units import format_bytes
from convserve.server import files

_FORMAT = b"convserve spool 1\n".ljust(64, b"\0")
# Left to the database and the algorithm cache, so that jobs can finish and be deleted on a disk that is full.
_HEADROOM_BYTES = 64 * 2**20
INPUTS, RESULTS = "inputs", "results"


class DamageError(StorageError):
    """It will not pass, so the job cannot go on."""


class SpoolFile:
    def __init__(self, path: Path, create: bool) -> None:
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT * create, 0o600), "r+b", buffering=0)  # noqa: SIM115
        header = os.pread(self._file.fileno(), len(_FORMAT), 0)
        if create and not header.strip(b"\0"):
            self.write(-len(_FORMAT), memoryview(_FORMAT))
        elif header != _FORMAT:
            self.close()
            raise DamageError("a file of the job is damaged on the server's disk")

    def try_lock(self) -> bool:
        """Until it is closed."""
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def reserve(self, offset: int, nbytes: int) -> None:
        """So that a full disk shows now, and not once the job has been acknowledged."""
        try:
            if nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), len(_FORMAT) + offset, nbytes)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise

    def cut(self, length: int) -> None:
        self._file.truncate(len(_FORMAT) + length)

    def write(self, offset: int, data: memoryview) -> None:
        while data.nbytes:
            count = os.pwrite(self._file.fileno(), data, len(_FORMAT) + offset)
            offset, data = offset + count, data[count:]

    def read(self, offset: int, into: memoryview) -> None:
        """What the file lacks reads as zeros, which a checksum then tells."""
        while into.nbytes and (count := os.preadv(self._file.fileno(), [into], len(_FORMAT) + offset)):
            offset, into = offset + count, into[count:]
        if into.nbytes:
            into[:] = bytes(into.nbytes)

    def sync(self) -> None:
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Spool:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "spool"

    def open(self, job_id: str, part: str, create: bool = False) -> SpoolFile:
        if create:
            files.make_folder(self._path)
        try:
            return SpoolFile(self._path / f"{job_id}.{part}", create)
        except FileNotFoundError:
            raise DamageError("a file of the job is missing on the server's disk") from None

    def require_room(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._path).free
        if nbytes + _HEADROOM_BYTES > free:
            raise StorageError(
                f"the server's disk is full: these items and their results take {format_bytes(nbytes)}, and it has "
                f"{format_bytes(max(free - _HEADROOM_BYTES, 0))} to spare"
            )

    def sync_names(self) -> None:
        for folder in (self._path, self._path.parent, self._path.parent.parent):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def job_ids(self) -> set[str]:
        return {path.stem for part in (INPUTS, RESULTS) for path in self._path.glob(f"*.{part}")}

    def remove(self, job_id: str, *parts: str) -> None:
        for part in parts or (INPUTS, RESULTS):
            (self._path / f"{job_id}.{part}").unlink(missing_ok=True)
