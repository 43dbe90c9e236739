"""What a front end, or the clerk, inherits from the supervisor."""

from collections.abc import Mapping
from typing import NamedTuple

from convserve.server.arena import Arena
from convserve.server.config import Config
from convserve.server.credentials import Credentials
from convserve.server.frontend.crew import Crew
from convserve.server.frontend.desk import Desk
from convserve.server.lifecycle import Facts
from convserve.server.metrics import Metrics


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
