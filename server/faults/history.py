"""The supervisor's side: from workers' crashes, decides which algorithms are barred and which problems refused."""

import json
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from convserve.server.common import files
from convserve.server.metrics.heartbeat import Activity

FORMAT_VERSION = 1

MAX_CRASHES = 3
_QUARANTINE_SECONDS, _HISTORY_SECONDS = 600, 3600
_MAX_PROBLEMS = 1000

log = logging.getLogger(__name__)


class Quarantine(NamedTuple):
    """What one problem has done to workers, and what follows from it. The supervisor sends it to every worker."""

    key: str
    barred: frozenset[str] = frozenset()
    # By time.monotonic().
    refused_until: float = 0.0
    # A worker was killed from outside while it ran the problem. One success clears that.
    suspected: bool = False
    # The problem has crashed untried algorithms too, or has crashed a worker again after a quarantine.
    is_confirmed: bool = False


class BarredAlgorithms:
    """One file per problem. Without the folder, a bar lasts as long as the supervisor."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "barred"

    def read(self, key: str) -> frozenset[str]:
        try:
            content = json.loads((self.path / f"{key}.json").read_bytes())
            return frozenset(content["algorithms"] if content["format"] == FORMAT_VERSION else ())
        except (OSError, LookupError, TypeError, ValueError, RecursionError):
            return frozenset()

    def add(self, activity: Activity) -> None:
        algorithms = sorted(self.read(activity.key) | {activity.algorithm_id})
        content = {"format": FORMAT_VERSION, "problem": activity.problem, "algorithms": algorithms}
        try:
            files.write_atomic(self.path / f"{activity.key}.json", json.dumps(content).encode())
        except OSError as error:
            log.warning("the bar on an algorithm will not outlast this server: %s", error)

    def clear(self) -> int:
        paths = list(self.path.glob("*.json"))
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)


@dataclass
class _Record:
    barred: set[str] = field(default_factory=set)
    # The algorithm that was running at each crash or hang.
    crashes: list[str] = field(default_factory=list)
    kills: int = 0
    crashed_in_trial: bool = False
    latest: float = 0.0


class CrashHistory:
    def __init__(self, state_dir: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = BarredAlgorithms(state_dir)
        self._clock = clock
        self._records: OrderedDict[str, _Record] = OrderedDict()

    def quarantines(self) -> tuple[Quarantine, ...]:
        return tuple(map(self._quarantine, self._records))

    def blame(self, activity: Activity, killed: bool) -> Quarantine:
        """Records a worker's exit. `killed` may be the system's answer to the problem's memory use, or unrelated."""
        record = self._records[activity.key] = self._records.pop(activity.key, _Record())
        if len(self._records) > _MAX_PROBLEMS:
            self._records.popitem(last=False)
        if self._clock() - record.latest > _HISTORY_SECONDS:
            record.crashes, record.kills, record.crashed_in_trial = [], 0, False
        record.latest = self._clock()
        if killed:
            record.kills += 1
        else:
            # An algorithm that passed the check gets a second chance, since the device may have been at fault.
            if activity.algorithm_id and (activity.is_trial or activity.algorithm_id in record.crashes):
                log.error("algorithm %s is barred from %s", activity.algorithm_id, activity.problem)
                record.barred.add(activity.algorithm_id)
                self._folder.add(activity)
            record.crashed_in_trial |= activity.is_trial
            record.crashes = [*record.crashes[-MAX_CRASHES:], activity.algorithm_id]
        quarantine = self._quarantine(activity.key)
        if quarantine.refused_until:
            log.error("%s keeps ending workers, and is refused for %d s", activity.problem, _QUARANTINE_SECONDS)
        return quarantine

    def clear(self, key: str) -> Quarantine:
        if key not in self._records:
            return Quarantine(key)
        self._records[key].kills = 0
        return self._quarantine(key)

    def _quarantine(self, key: str) -> Quarantine:
        record = self._records[key]
        exits = len(record.crashes) + record.kills
        until = record.latest + _QUARANTINE_SECONDS if exits >= MAX_CRASHES else 0.0
        is_confirmed = exits > MAX_CRASHES or (record.crashed_in_trial and len(record.crashes) >= MAX_CRASHES)
        return Quarantine(key, frozenset(record.barred), until, record.kills > 0, is_confirmed)
