"""The last version of each removed program, so that a version number never names two contents."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from convserve.core.errors import StorageError
from convserve.server.common import files

_FORMAT = 1
_MAX_NAMES = 4096

log = logging.getLogger(__name__)


class RetiredVersions:
    """Reads and writes retired.json. The caller must hold the store's lock."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "retired.json"

    def last_version(self, name: str) -> int:
        return self._read().get(name, 0)

    def add(self, name: str, version: int) -> None:
        latest = [*(pair for pair in self._read().items() if pair[0] != name), (name, version)][-_MAX_NAMES:]
        # A full disk must not keep a program from being removed.
        with suppress(OSError):
            files.write_atomic(self._path, _write_versions(dict(latest)))

    def _read(self) -> dict[str, int]:
        try:
            return _read_versions(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError, AttributeError):
            log.warning("%s is damaged, so the versions of removed programs start again from 1", self._path)
            return {}


def _write_versions(versions: dict[str, int]) -> bytes:
    """Serialises the versions, whose names are in the order of their removal."""
    return json.dumps({"format": _FORMAT, "versions": versions}).encode()


def _read_versions(text: bytes) -> dict[str, int]:
    given = json.loads(text)
    if given["format"] > _FORMAT:
        raise StorageError(
            f"the server's programs/retired.json has format {given['format']}, which needs a later version of convserve"
        )
    return {name: int(version) for name, version in given["versions"].items()}
