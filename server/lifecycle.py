"""What the supervisor and its worker tell each other, pickled, over the worker's standard input and output."""

import logging
from dataclasses import dataclass

from convserve.core.options import Policy
from convserve.core.problem import Problem
from convserve.server.config import Config

# How long requests in progress get to finish when the server stops.
DRAIN_SECONDS = 10.0


@dataclass(frozen=True)
class Orders:
    """The only message to the worker. The end of its input then tells it to stop."""

    config: Config
    generation: int = 0
    # Why the first worker chose the engine that a replacement is held to.
    engine_reason: str = ""
    # Tuned before the worker listens.
    warm: tuple[tuple[Problem, Policy], ...] = ()


@dataclass(frozen=True)
class Warmed:
    index: int
    failure: str | None


@dataclass(frozen=True)
class Ready:
    listen: str
    metrics_listen: str
    engine: str
    engine_reason: str


@dataclass(frozen=True)
class Failed:
    cause: str


def configure_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("convserve").setLevel(level.upper())
