"""The worker's side: before a problem runs, checks its quarantine and tells the supervisor how long it may take."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from convserve.core.errors import NoAlgorithmError
from convserve.core.problem import Convolution, Problem
from convserve.server.common.errors import SuspendedError
from convserve.server.common.problem_format import problem_to_json
from convserve.server.engines.base import Candidate, Note
from convserve.server.engines.engine import Engine
from convserve.server.faults.history import MAX_CRASHES, BarredAlgorithms, Quarantine
from convserve.server.limits import too_many_operations
from convserve.server.metrics.heartbeat import WorkerHeartbeat
from convserve.server.signature import digest

# Rates that a working device beats many times over, even while the tuner checks a poor algorithm.
_SLOWEST_CPU_OPERATIONS, _SLOWEST_GPU_OPERATIONS = 1e9, 5e10
_SLOWEST_BYTES = 1e8
# The CPU engine may take a step of Python for each tap of a filter.
_CPU_TAP_SECONDS = 2e-4
BARRED = "it has crashed or hung a worker (`convserve cache clear` and a restart lift the bar)"


@dataclass(frozen=True)
class WorkEstimate:
    """The size of some work, such as a problem, a transfer or a program. Its summary identifies it."""

    summary: str
    operations: int
    nbytes: int
    taps: int = 0

    @staticmethod
    def of(problem: Problem) -> "WorkEstimate":
        nbytes = sum(spec.nbytes for spec in (*problem.inputs, problem.output))
        taps = math.prod(problem.w_size) if isinstance(problem, Convolution) else 0
        return WorkEstimate(str(problem), problem.operations, nbytes, taps)


class FaultGuards:
    def __init__(self, engine: Engine, state_dir: Path, max_operations: float, heartbeat: WorkerHeartbeat) -> None:
        # Stored bars are keyed without cuBLAS's version, and would be lost if it entered the key.
        versions = {name: version for name, version in engine.info.versions.items() if name != "cublas"}
        self.fingerprint = replace(engine.info, versions=versions).fingerprint
        self.min_operations_per_second = (
            _SLOWEST_CPU_OPERATIONS if engine.device.shares_host_memory else _SLOWEST_GPU_OPERATIONS
        )
        self.tap_seconds = _CPU_TAP_SECONDS if engine.device.shares_host_memory else 0.0
        self.folder = BarredAlgorithms(state_dir)
        self.max_operations = max_operations
        self.heartbeat = heartbeat
        self.quarantines: dict[str, Quarantine] = {}
        self.updates = 0
        # Called with the key of a suspected problem that has succeeded.
        self.on_cleared: Callable[[str], None] = lambda key: None
        self.of = lru_cache(maxsize=1024)(lambda problem: FaultGuard(self, problem))

    def update(self, quarantine: Quarantine) -> None:
        self.quarantines[quarantine.key] = quarantine
        self.updates += 1


class FaultGuard:
    def __init__(self, guards: FaultGuards, problem: Problem | WorkEstimate) -> None:
        self._guards = guards
        subject = problem.summary if isinstance(problem, WorkEstimate) else problem_to_json(problem)
        self._key = digest([guards.fingerprint, subject])
        self._barred_earlier = guards.folder.read(self._key)
        # Other work has only one algorithm, so one fault of the device would bar that work for good.
        self._has_alternatives = isinstance(problem, Convolution)
        estimate = problem if isinstance(problem, WorkEstimate) else WorkEstimate.of(problem)
        self._summary, self.operations = estimate.summary, estimate.operations
        self._allowance = (
            min(self.operations, guards.max_operations) / guards.min_operations_per_second
            + estimate.nbytes / _SLOWEST_BYTES
            + estimate.taps * guards.tap_seconds
        )

    @property
    def is_quarantined(self) -> bool:
        quarantine = self._guards.quarantines.get(self._key)
        return quarantine is not None and quarantine.refused_until > time.monotonic()

    def check_not_quarantined(self) -> None:
        quarantine = self._guards.quarantines.get(self._key)
        if quarantine and (seconds := quarantine.refused_until - time.monotonic()) > 0:
            raise (NoAlgorithmError if quarantine.is_confirmed else SuspendedError)(
                f"{self._summary} has crashed or hung the server's worker {MAX_CRASHES} times or more, and is "
                f"refused for the next {seconds:.0f} s"
            )

    def bars(self, algorithm_id: str) -> bool:
        if not self._has_alternatives:
            return False
        quarantine = self._guards.quarantines.get(self._key)
        return algorithm_id in self._barred_earlier or (quarantine is not None and algorithm_id in quarantine.barred)

    def rejection_reason(self, algorithm_id: str, candidate: Candidate) -> str | None:
        if self.bars(algorithm_id):
            return BARRED
        # The request passed the limit only by the operations that an FFT would take.
        if self.operations > self._guards.max_operations and Note.FFT not in candidate.notes:
            return too_many_operations("it", self.operations, self._guards.max_operations)
        return None

    def begin(self, algorithm_id: str = "", is_trial: bool = False) -> None:
        """If the worker ends or hangs from now on, this problem is blamed."""
        self._guards.heartbeat.begin(self._key, self._summary, algorithm_id, is_trial, self._allowance)

    def succeeded(self) -> None:
        quarantine = self._guards.quarantines.get(self._key)
        if quarantine and quarantine.suspected:
            self._guards.update(quarantine._replace(suspected=False))
            self._guards.on_cleared(self._key)
