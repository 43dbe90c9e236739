"""The last version of each removed program, so that a version number never names two contents."""

import json
from contextlib import suppress
from pathlib import Path

from convserve.server import files

_FORMAT = 1
_MOST_NAMES = 4096


class RetiredVersions:
    """For use with the store's lock held."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "retired.json"

    def of(self, name: str) -> int:
        return self._read().get(name, 0)

    def add(self, name: str, version: int) -> None:
        latest = [*(pair for pair in self._read().items() if pair[0] != name), (name, version)][-_MOST_NAMES:]
        # A full disk must not keep a program from being removed.
        with suppress(OSError):
            files.write_whole(self._path, json.dumps({"format": _FORMAT, "versions": dict(latest)}).encode())

    def _read(self) -> dict[str, int]:
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return {name: int(version) for name, version in json.loads(self._path.read_bytes())["versions"].items()}
        return {}
