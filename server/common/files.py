"""Files in the state folder, which only their user can read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convserve.core.errors import ConvError, StorageError


def make_folder(path: Path) -> None:
    """`Path.mkdir` would leave the parents that it makes open to all."""
    if not path.is_dir():
        if not path.parent.exists():
            make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)


def sync_folder(path: Path) -> None:
    """Makes the folder's entries survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: bytes) -> None:
    """A crash never leaves half a file, and processes can share the folder with no lock."""
    make_folder(path.parent)
    descriptor, temporary = tempfile.mkstemp(".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise


@contextmanager
def storage_errors(folder_name: str) -> Iterator[None]:
    """Turns an OSError into the StorageError that a client is sent."""
    try:
        yield
    except ConvError:
        # Some of these are OSErrors too.
        raise
    except OSError as error:
        raise StorageError(f"the server's {folder_name} cannot be used: {error.strerror or error}") from error
