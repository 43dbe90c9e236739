"""What a front end, or the clerk, inherits from the supervisor."""

from collections.abc import Mapping
from typing import NamedTuple

from convserve.server.common.config import Config
from convserve.server.common.credentials import CredentialFiles
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.messages import WorkerInfo
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.requests.tracker import AppContext
from convserve.server.requests.worker_pool import WorkerPool


class InheritedState(NamedTuple):
    config: Config
    metrics: ServerMetrics
    arena: Arena
    credentials: CredentialFiles
    # Of each device's latest worker.
    facts: Mapping[int, WorkerInfo]

    def open_app(self, row: int, for_batch: bool = False) -> AppContext:
        """On the event loop of the process that takes this row."""
        self.metrics.take_row(row)
        workers = WorkerPool(self.config, self.metrics, self.facts, for_batch)
        return AppContext(self.config, workers, self.arena, self.metrics, self.credentials)
