"""The folder of programs, one file each. Any number of processes and servers may share it."""

import fcntl
import hashlib
import logging
import os
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import (
    CancelledError,
    InvalidArgumentError,
    PermissionDeniedError,
    ProgramNotFoundError,
    StorageError,
    TooLargeError,
)
from convserve.core.graph import Graph, check_program_name
from convserve.core.options import DEFAULT_MAX_BATCH, Policy
from convserve.core.units import format_bytes
from convserve.server.common import files
from convserve.server.common.config import Config
from convserve.server.programs.file_format import PREAMBLE, DamagedProgramError, ProgramFile, file_ending, file_stamp
from convserve.server.programs.header import Header, start_digest
from convserve.server.programs.retired import RetiredVersions
from convserve.server.programs.used_shapes import UsedShapes
from convserve.server.tasks import RunProgram

# Each program counts as at least this much, so that the quota bounds the number of programs too.
_MIN_CHARGED_BYTES = 16 * 2**20

log = logging.getLogger(__name__)

storage_errors = partial(files.storage_errors, "folder of programs")


@dataclass(frozen=True, eq=False)
class StoredProgram:
    """A program in the store. The store returns the same object for as long as the file stays the same."""

    path: Path
    stamp: tuple[int, ...]
    header: Header

    @staticmethod
    def read(path: Path) -> "StoredProgram":
        with ProgramFile(path) as file:
            return StoredProgram(path, file.stamp, file.header)

    def task(self, inputs: tuple[TensorSpec, ...], keep: bool = False) -> RunProgram:
        header = self.header
        return RunProgram(str(self.path), header.name, header.digest, inputs, header.policy, header.max_batch, keep)

    def require_digest(self, digest: str) -> None:
        """Raises if a digest is given and is not this program's."""
        if digest and digest != self.header.digest:
            raise ProgramNotFoundError(
                f"program {self.header.name!r} has been replaced by version {self.header.version}"
            )


class ProgramStore:
    def __init__(self, config: Config) -> None:
        self.folder = config.state_dir.absolute() / "programs"
        self.retired = RetiredVersions(self.folder)
        self.shapes = UsedShapes(config.state_dir)
        self._quota = config.program_bytes
        self._known: dict[Path, StoredProgram] = {}

    def path_of(self, name: str) -> Path:
        """The program's file. It is named by a digest, since some file systems ignore letter case."""
        return self.folder / f"{_short_digest(check_program_name(name))}.program"

    def get(self, name: str) -> StoredProgram:
        path = self.path_of(name)
        with storage_errors():
            is_new = path not in self._known
            if stored := self._current(path):
                if is_new:
                    # Forgets the programs that another process has removed.
                    for gone in set(self._known) - set(self.folder.iterdir()):
                        self._known.pop(gone, None)
                return stored
        raise ProgramNotFoundError(f"the server has no program named {name!r}")

    def all(self) -> list[StoredProgram]:
        """Lists the programs that can be read, sorted by name."""
        found = []
        with storage_errors():
            for path in {*self.folder.glob("*.program"), *list(self._known)}:
                try:
                    found.append(self._current(path))
                except StorageError as error:
                    log.warning("%s is left out: %s", path, error)
        return sorted(filter(None, found), key=lambda stored: stored.header.name)

    def remove(self, owner: str, name: str) -> bool:
        path = self.path_of(name)
        if not path.exists():
            return False
        with self.locked():
            if header := self.check_owner(owner, name):
                self.retired.add(name, header.version)
            path.unlink(missing_ok=True)
            self._known.pop(path, None)
            self.shapes.remove(name)
            files.sync_folder(self.folder)
        return True

    def check_owner(self, owner: str, name: str) -> Header | None:
        """Checks that `owner` may replace or remove a program, and returns its current header, if it has one.

        Anyone may replace a program whose header is damaged.
        """
        try:
            stored = self._current(self.path_of(name))
        except DamagedProgramError:
            return None
        if stored and stored.header.owner != owner:
            whose = stored.header.owner or "clients with no identity"
            raise PermissionDeniedError(f"program {name!r} belongs to {whose}; only its owner may replace or remove it")
        return stored.header if stored else None

    def require_room(self, owner: str, name: str, nbytes: int) -> None:
        """Checks the quota, with the lock held. Uploads in progress count, and files of killed ones are removed."""
        others = (each.header for each in self.all())
        sizes = [each.graph.weight_bytes for each in others if each.owner == owner and each.name != name]
        for path in self.folder.glob("*.upload"):
            with suppress(FileNotFoundError), open(path, "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    if path.name.startswith(_short_digest(owner)):
                        sizes.append(os.fstat(file.fileno()).st_size)
        held = sum(max(size, _MIN_CHARGED_BYTES) for size in sizes)
        charge = max(nbytes, _MIN_CHARGED_BYTES)
        if held + charge > self._quota:
            raise TooLargeError(
                f"{format_bytes(charge)} more would pass the server's program_bytes limit of "
                f"{format_bytes(self._quota)}, since your other programs count {format_bytes(held)}, each at least "
                f"{format_bytes(_MIN_CHARGED_BYTES)}; remove some"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        files.make_folder(self.folder)
        with open(self.folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _current(self, path: Path) -> StoredProgram | None:
        stored = self._known.get(path)
        try:
            if stored is None or stored.stamp != file_stamp(os.stat(path)):
                stored = self._known[path] = StoredProgram.read(path)
        except (FileNotFoundError, NotADirectoryError):
            self._known.pop(path, None)
            return None
        return stored


class ProgramUpload:
    """An upload, which others cannot see until `commit`. Its methods block, and any thread may call them."""

    def __init__(
        self,
        store: ProgramStore,
        owner: str,
        name: str,
        graph: Graph,
        policy: Policy,
        max_batch: int = DEFAULT_MAX_BATCH,
    ) -> None:
        self._store = store
        self._owner = owner
        self._name = name
        self._graph = graph
        self._policy = policy
        self._max_batch = max_batch
        self._missing = graph.weight_bytes
        self._digest = start_digest(graph, policy, max_batch)
        self._finished: Header | None = None
        self._checksum = 0
        self._lock = threading.Lock()
        with store.locked():
            store.check_owner(owner, name)
            store.require_room(owner, name, graph.weight_bytes)
            descriptor, self._path = tempfile.mkstemp(".upload", _short_digest(owner), store.folder)
            self._file = open(descriptor, "wb", buffering=0)  # noqa: SIM115
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                self._file.truncate(len(PREAMBLE) + graph.weight_bytes)
                self._append(PREAMBLE)
            except OSError:
                self.close()
                raise

    def write(self, chunk: memoryview) -> None:
        with self._lock:
            if chunk.nbytes > self._missing:
                raise InvalidArgumentError(
                    f"a chunk has {chunk.nbytes} bytes, but the weights lack only {self._missing}"
                )
            self._append(chunk)
            self._digest.update(chunk)
            self._missing -= chunk.nbytes
            self._checksum = zlib.crc32(chunk, self._checksum)

    def finish(self) -> StoredProgram:
        """Completes the file, so that workers can prepare the program while its name still has the earlier version."""
        with self._lock:
            if self._missing:
                raise InvalidArgumentError(f"the stream ended {self._missing} bytes short of the weights")
            header = self._write_ending(self._header())
            return StoredProgram(Path(self._path), file_stamp(os.fstat(self._file.fileno())), header)

    def commit(self) -> StoredProgram:
        if self._finished is None:
            self.finish()
        with self._lock, self._store.locked():
            self._require_open()
            # Another load of this name may have ended since.
            if self._finished and (header := self._header()).version != self._finished.version:
                self._write_ending(header)
            os.replace(self._path, self._store.path_of(self._name))
            files.sync_folder(self._store.folder)
            files.sync_folder(self._store.folder.parent)
            return self._store.get(self._name)

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._file.close()
            os.unlink(self._path)

    def _header(self) -> Header:
        earlier = self._store.check_owner(self._owner, self._name)
        digest = self._digest.hexdigest()[:32]
        version = 1 + (earlier.version if earlier else self._store.retired.last_version(self._name))
        created = time.time()
        # Identical content keeps its version, but is still written, which repairs damaged weights.
        if earlier and earlier.digest == digest:
            version, created = earlier.version, earlier.created
        return Header(self._name, self._owner, version, created, digest, self._graph, self._policy, self._max_batch)

    def _write_ending(self, header: Header) -> Header:
        self._require_open()
        self._file.truncate(self._file.seek(len(PREAMBLE) + self._graph.weight_bytes))
        self._append(file_ending(header, self._checksum))
        os.fsync(self._file)
        self._finished = header
        return header

    def _require_open(self) -> None:
        if self._file.closed:
            raise CancelledError("the upload was abandoned")

    def _append(self, data: bytes | memoryview) -> None:
        self._require_open()
        rest = memoryview(data)
        while rest.nbytes:
            rest = rest[self._file.write(rest) :]


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
