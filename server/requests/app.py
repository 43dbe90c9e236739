"""What all the requests of one front end share. The job scheduler has the same."""

from collections.abc import Mapping
from typing import NamedTuple

from convserve.server.common.config import Config
from convserve.server.common.credentials import CredentialFiles
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.lane_port import LanePort
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.programs.store import ProgramStore, StoredProgram
from convserve.server.requests.auth import Authenticator
from convserve.server.requests.staging import Staging
from convserve.server.requests.tracker import RequestInfo, RequestTracker
from convserve.server.requests.worker_pool import WorkerPool
from convserve.server.tasks import WorkerInfo


class InheritedState(NamedTuple):
    """What the process gets from the supervisor, by being forked from it."""

    config: Config
    metrics: ServerMetrics
    arena: Arena
    credentials: CredentialFiles
    # By device, its latest worker.
    workers: Mapping[int, WorkerInfo]
    lane_port: LanePort | None = None


class AppContext:
    def __init__(self, inherited: InheritedState, process_index: int, for_jobs: bool = False) -> None:
        """Must be made on the process's event loop. `process_index` is the process's row in the shared counters."""
        self.config = config = inherited.config
        self.metrics = metrics = inherited.metrics
        metrics.take_row(process_index)
        self.workers = WorkerPool(config, metrics, inherited.workers, for_jobs)
        self.auth = Authenticator(config, inherited.credentials)
        self.tracker = RequestTracker(config, metrics, self.auth)
        self.staging = Staging(inherited.arena, self.workers, metrics.inflight_bytes, config.inflight_bytes or 0)
        self.programs = ProgramStore(config)

    def attribute(self, info: RequestInfo, stored: StoredProgram) -> None:
        """Has the request counted as a call of that program."""
        info.program = stored.header.name
        self.metrics.programs.add(info.program)

    def is_serving(self) -> bool:
        return not self.tracker.is_draining and bool(self.workers.available())
