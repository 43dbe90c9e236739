"""Host memory that several processes can map. Nothing here touches a GPU."""

import fcntl
import mmap
import os
import tempfile

import numpy as np

CAN_SEAL = hasattr(os, "memfd_create")


def create_memory(name: str, nbytes: int) -> int:
    """Returns a descriptor, which the caller must close. On Linux its size is sealed, so no holder can shrink it."""
    if CAN_SEAL:
        descriptor = os.memfd_create(f"convserve-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, nbytes)
        if CAN_SEAL:
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class SharedRegion:
    """Mapped for as long as this object or a view of it lives."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.mapping = mmap.mmap(descriptor, nbytes)
        self.view = memoryview(self.mapping)
        self.nbytes = nbytes
        self.address: int = np.frombuffer(self.mapping, np.uint8).ctypes.data
