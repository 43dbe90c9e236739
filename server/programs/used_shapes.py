"""The input shapes that each program is called with, from which a new worker or a new version is warmed.

They are hints, so a file that cannot be read or written costs only time.
"""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from convserve.core.dtypes import Shape
from convserve.core.graph_rules import MAX_WARM_SHAPES
from convserve.server.common import files

_FORMAT_VERSION = 1
_MAX_UNNAMED = MAX_WARM_SHAPES
# A shape is out of use once the program has had other calls for this long.
_UNUSED_SECONDS = 24 * 3600

# The shape of each input.
CallShape = tuple[Shape, ...]

log = logging.getLogger(__name__)


class UsedShape(NamedTuple):
    inputs: CallShape
    # In seconds since 1970.
    last_used: float
    # Whether a load named it, which keeps it however long it is unused.
    is_named: bool = False


class UsedShapes:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "shapes"

    def __bool__(self) -> bool:
        return any(self._folder.glob("*.json"))

    def read(self, name: str) -> list[UsedShape]:
        """The most recently used comes first."""
        path = self._path(name)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != _FORMAT_VERSION:
                raise ValueError(f"its format is {stored['format']!r}, and this version reads {_FORMAT_VERSION}")
            return [
                UsedShape(tuple(tuple(map(int, shape)) for shape in each["inputs"]), float(each["used"]), each["named"])
                for each in stored["shapes"]
            ]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("ignoring %s: %r", path, error)
            return []

    def add(self, name: str, used: Iterable[CallShape]) -> None:
        with self._changing(name) as known:
            for inputs in used:
                known[inputs] = UsedShape(inputs, time.time(), inputs in known and known[inputs].is_named)

    def set_named(self, name: str, named: Iterable[CallShape]) -> None:
        with self._changing(name) as known:
            known |= {inputs: each._replace(is_named=False) for inputs, each in known.items()}
            known |= {inputs: UsedShape(inputs, time.time(), True) for inputs in named}

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    @contextmanager
    def _changing(self, name: str) -> Iterator[dict[CallShape, UsedShape]]:
        """Under a lock, since workers and front ends both write."""
        with ExitStack() as locked:
            # Without the lock, writing fails too, and says why.
            with suppress(OSError):
                files.make_folder(self._folder)
                locked.callback(os.close, descriptor := os.open(self._folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield (known := {each.inputs: each for each in self.read(name)})
            self._write(name, known.values())

    def _write(self, name: str, shapes: Iterable[UsedShape]) -> None:
        latest_first = sorted(shapes, key=lambda each: -each.last_used)
        recent = [each for each in latest_first if not each.is_named and time.time() - each.last_used < _UNUSED_SECONDS]
        written = [
            {"inputs": each.inputs, "used": each.last_used, "named": each.is_named}
            for each in latest_first
            if each.is_named or each in recent[:_MAX_UNNAMED]
        ]
        try:
            content = json.dumps({"format": _FORMAT_VERSION, "program": name, "shapes": written})
            files.write_atomic(self._path(name), content.encode())
        except OSError as error:
            log.warning("the shapes of program %s will not outlast this worker: %s", name, error)

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"
