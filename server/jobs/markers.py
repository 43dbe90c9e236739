"""Deletions and cancellations that have been ordered, and that the database may not have recorded yet.

Each is an empty file in the job folder, ID.deleted or ID.cancelled. That takes no block of the disk, so it can be made
when no transaction can. It is also the only thing that ever lets the server remove a job's results.
"""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from convserve.server.common import files

DELETED, CANCELLED = "deleted", "cancelled"
# A marker is removed once it is obeyed, so a file of the operator's must not pass for one.
_NAME = re.compile(rf"([0-9a-f]{{16}})\.({DELETED}|{CANCELLED})")


class Markers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, job_id: str, kind: str, spare: list[Path]) -> None:
        """On a disk that has not even an inode left, one of the `spare` files becomes the marker."""
        path = self._folder / f"{job_id}.{kind}"
        try:
            path.touch(0o600)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not spare:
                raise
            spare[0].rename(path).write_bytes(b"")
        files.sync_folder(self._folder)

    def read(self) -> dict[str, dict[str, float]]:
        """For each kind, the jobs' ids, with the time of each order."""
        found: dict[str, dict[str, float]] = {DELETED: {}, CANCELLED: {}}
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                if marker := _NAME.fullmatch(name):
                    job_id, kind = marker.groups()
                    with suppress(FileNotFoundError):
                        found[kind][job_id] = (self._folder / name).stat().st_mtime
        return found

    def remove(self, job_id: str, kind: str) -> None:
        (self._folder / f"{job_id}.{kind}").unlink(missing_ok=True)
