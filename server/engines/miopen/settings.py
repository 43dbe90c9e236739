"""What MIOpen reads from the environment, once, and the folder in which it keeps its files."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

from convserve.server.engines.base import DeviceLostError
from convserve.server.engines.kernel_cache import KernelCache

_MIN_FREE_BYTES_AT_START = 64 * 2**20
_MIN_FREE_BYTES = 16 * 2**20

log = logging.getLogger(__name__)


class Environment:
    """Sets MIOpen's environment variables, so it must be created before the library is loaded."""

    def __init__(self, cache: KernelCache) -> None:
        folder = cache.folder_for("miopen")
        self._is_temporary = folder is None or not _has_room(folder, _MIN_FREE_BYTES_AT_START)
        if folder is None or self._is_temporary:
            log.warning("MIOpen's kernels will not outlast this worker: the state folder is full or read-only")
            folder = Path(tempfile.mkdtemp(prefix="convserve-miopen-"))
        self._folder = folder.absolute()
        os.environ.update(
            MIOPEN_USER_DB_PATH=str(self._folder),
            MIOPEN_CUSTOM_CACHE_DIR=str(self._folder),
            # MIOpen's record of earlier searches ignores determinism and the workspace limit, unlike our cache.
            MIOPEN_DEBUG_DISABLE_FIND_DB="1",
            # A saved solution does not keep the attribute that forbids TF32.
            MIOPEN_TF32_OVERRIDE="0",
        )

    def check_disk_space(self) -> None:
        """MIOpen fails on any kernel that it cannot save, and only a new process can give it another folder."""
        if not self._is_temporary and not _has_room(self._folder, _MIN_FREE_BYTES):
            raise DeviceLostError(f"MIOpen can no longer write to {self._folder}")

    def close(self) -> None:
        if self._is_temporary:
            shutil.rmtree(self._folder, ignore_errors=True)


def _has_room(folder: Path, nbytes: int) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
        return shutil.disk_usage(folder).free >= nbytes
    except OSError:
        return False
