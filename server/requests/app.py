"""What a front end, or the clerk, inherits from the supervisor."""

from collections.abc import Mapping
from typing import NamedTuple

from convserve.server.common.config import Config
from convserve.server.common.credentials import Credentials
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.messages import Facts
from convserve.server.metrics.registry import Metrics
from convserve.server.requests.tracker import Desk
from convserve.server.requests.worker_pool import Crew


class Estate(NamedTuple):
    config: Config
    metrics: Metrics
    arena: Arena
    credentials: Credentials
    # Of each device's latest worker.
    facts: Mapping[int, Facts]

    def open_desk(self, row: int, for_batch: bool = False) -> Desk:
        """On the event loop of the process that takes this row."""
        self.metrics.take_row(row)
        crew = Crew(self.config, self.metrics, self.facts, for_batch)
        return Desk(self.config, crew, self.arena, self.metrics, self.credentials)
