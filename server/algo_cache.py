"""Signature -> recipe, in memory and on disk.

Each entry is one JSON file, named by its signature's digest, written whole and then renamed. So a crash never
leaves half an entry, and servers can share a folder with no lock.
"""

import json
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convserve.server.common import files
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature, digest

FORMAT_VERSION = 1
# A trial's rejection, as it is stored, which marks its entry as not final.
UNFINISHED = "not tried yet: the tuning time ran out, and the search will go on when the server is idle"

_ENTRIES_IN_MEMORY = 2048
# An entry's modification time tells every server when it was last used, to this precision.
_TOUCH_SECONDS = 60
_ABANDONED_SECONDS = 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """What the tuner learned of one candidate."""

    algorithm_id: str
    name: str
    recipe: Mapping[str, Any]
    notes: tuple[str, ...]
    workspace_bytes: int | None = None
    seconds: float | None = None
    error: float | None = None
    rejection: str | None = None
    # The time on resident tensors, which have the recipe's layout and its transformed filter already.
    resident_seconds: float | None = None
    chosen_for_resident: bool = False

    @property
    def passed(self) -> bool:
        return self.error is not None and self.rejection is None

    def to_json(self) -> dict[str, Any]:
        return {
            "algorithm_id": self.algorithm_id,
            "name": self.name,
            "recipe": self.recipe,
            "notes": self.notes,
            "workspace_bytes": self.workspace_bytes,
            "seconds": self.seconds,
            "error": self.error,
            "rejection": self.rejection,
            "resident_seconds": self.resident_seconds,
            "chosen_for_resident": self.chosen_for_resident,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Trial":
        return Trial(
            algorithm_id=data["algorithm_id"],
            name=data["name"],
            recipe=data["recipe"],
            notes=tuple(data["notes"]),
            workspace_bytes=data["workspace_bytes"],
            seconds=data["seconds"],
            error=data["error"],
            rejection=data["rejection"],
            resident_seconds=data["resident_seconds"],
            chosen_for_resident=data["chosen_for_resident"],
        )


@dataclass(frozen=True)
class TuningResult:
    """Every candidate's trial. The first one passed the check, and is the one that is served."""

    trials: tuple[Trial, ...]
    # False keeps the result off the disk, because a temporary shortage of memory affected it.
    persistent: bool = True

    @property
    def chosen(self) -> Trial:
        return self.trials[0]

    @cached_property
    def is_final(self) -> bool:
        """False if its search ran out of time before a candidate that might be far faster was timed."""
        return all(trial.rejection != UNFINISHED for trial in self.trials)

    @cached_property
    def chosen_for_resident(self) -> Trial:
        return next((trial for trial in self.trials if trial.chosen_for_resident and trial.passed), self.chosen)


@dataclass(frozen=True)
class Record:
    """An entry as a file holds it."""

    signature: Mapping[str, Any]
    entry: TuningResult

    @cached_property
    def key(self) -> str:
        return digest(self.signature)

    def to_json(self) -> dict[str, Any]:
        body = {"signature": self.signature, "trials": [trial.to_json() for trial in self.entry.trials]}
        return {"format": FORMAT_VERSION, "checksum": digest(body), **body}

    @staticmethod
    def from_json(data: Any) -> "Record":
        """Raises ValueError for anything that `to_json` did not make."""
        try:
            if data["format"] != FORMAT_VERSION:
                raise ValueError(f"its format is {data['format']!r}, and this version reads {FORMAT_VERSION}")
            if data["checksum"] != digest({"signature": data["signature"], "trials": data["trials"]}):
                raise ValueError("its checksum does not match")
            entry = TuningResult(tuple(map(Trial.from_json, data["trials"])))
            if not entry.chosen.passed:
                raise ValueError("its algorithm was never checked")
            return Record(dict(data["signature"]), entry)
        except (LookupError, TypeError) as error:
            raise ValueError("it is not a cache entry") from error


class CacheFolder:
    """The entries on disk. Safe to use from several processes at once."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "algorithms"

    def read(self, key: str) -> Record | None:
        path = self._file(key)
        try:
            record = Record.from_json(json.loads(path.read_bytes()))
            if record.key != key:
                raise ValueError("it belongs to another signature")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            log.warning("ignoring %s: %s", path, error)
            return None
        return record

    def write(self, record: Record) -> None:
        files.write_atomic(self._file(record.key), json.dumps(record.to_json(), separators=(",", ":")).encode())

    def keys(self) -> list[str]:
        try:
            return sorted(name.removesuffix(".json") for name in os.listdir(self.path) if name.endswith(".json"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def keys_by_last_use(self) -> list[str]:
        """The keys, most recently used first."""
        return sorted(self.keys(), key=lambda key: -_modified_at(self._file(key)))

    def records(self) -> Iterator[Record]:
        return filter(None, map(self.read, self.keys()))

    def touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self._file(key))

    def remove(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def trim(self, max_entries: int) -> int:
        """Removes the least recently used entries, and what killed writers left behind. Returns how many remain."""
        names = os.listdir(self.path)
        for name in names:
            if name.endswith(".tmp") and time.time() - _modified_at(self.path / name) > _ABANDONED_SECONDS:
                (self.path / name).unlink(missing_ok=True)
        keys = [name.removesuffix(".json") for name in names if name.endswith(".json")]
        if len(keys) > max_entries:
            # A little extra, so that a full folder is not sorted on every write.
            for key in sorted(keys, key=lambda key: _modified_at(self._file(key)))[
                : len(keys) - max_entries + max_entries // 20
            ]:
                self.remove(key)
            return max_entries - max_entries // 20
        return len(keys)

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.json"


def _modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


@dataclass
class _InMemory:
    record: Record
    touched: float = float("-inf")


class AlgoCache:
    """For use by one thread. If the folder cannot be written, entries stay in memory only."""

    def __init__(self, state_dir: Path, max_entries: int, metrics: DeviceMetrics | None = None) -> None:
        self._metrics = metrics = metrics or DeviceMetrics()
        self._folder = CacheFolder(state_dir)
        self._max_entries = max_entries
        self._recent: OrderedDict[Signature, _InMemory] = OrderedDict()
        with suppress(OSError):
            metrics.cache_entries.set(len(self._folder.keys()))

    def get(self, signature: Signature) -> TuningResult | None:
        in_memory = self._recent.get(signature)
        if in_memory is None:
            record = self._folder.read(digest(signature.to_json()))
            if record is None:
                return None
            in_memory = self._keep_in_memory(signature, record)
        self._recent.move_to_end(signature)
        if time.monotonic() - in_memory.touched > _TOUCH_SECONDS:
            in_memory.touched = time.monotonic()
            self._folder.touch(in_memory.record.key)
        return in_memory.record.entry

    def last_used(self, fingerprint: str) -> Iterator[tuple[Signature, TuningResult]]:
        """The entries with this fingerprint, most recently used first. Reading them is not a use."""
        keys: list[str] = []
        with suppress(OSError):
            keys = self._folder.keys_by_last_use()
        for record in filter(None, map(self._folder.read, keys)):
            if record.signature.get("fingerprint") == fingerprint:
                with suppress(ValueError):
                    signature = Signature.from_json(record.signature)
                    yield signature, self._keep_in_memory(signature, record).record.entry

    def put(self, signature: Signature, entry: TuningResult) -> None:
        record = Record(signature.to_json(), entry)
        self._keep_in_memory(signature, record)
        if not entry.persistent:
            return
        try:
            self._folder.write(record)
            self._metrics.cache_entries.set(self._folder.trim(self._max_entries))
        except OSError as error:
            self._metrics.state_failures.add(1)
            log.warning("the algorithm for %s will not outlast this worker: %s", signature.problem, error)

    def discard(self, signature: Signature) -> None:
        self._recent.pop(signature, None)
        with suppress(OSError):
            self._folder.remove(digest(signature.to_json()))

    def _keep_in_memory(self, signature: Signature, record: Record) -> _InMemory:
        in_memory = self._recent[signature] = _InMemory(record)
        if len(self._recent) > min(self._max_entries, _ENTRIES_IN_MEMORY):
            self._recent.popitem(last=False)
        return in_memory
