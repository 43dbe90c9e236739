"""What the supervisor and its children send each other, pickled. A child exits when its socket closes."""

from dataclasses import dataclass

from convserve.core.options import Policy
from convserve.core.problem import Problem
from convserve.server.common.config import Config
from convserve.server.faults.history import Quarantine
from convserve.server.tasks import WorkerInfo

Shapes = tuple[tuple[Problem, Policy], ...]


@dataclass(frozen=True)
class WorkerConfig:
    """The first message to a worker. It is later sent `Connect` and `Quarantine`."""

    config: Config
    device: int
    # Inherited: the device's metrics, the arena and the server's metrics. With none, it exits after `WorkerInfo`.
    descriptors: tuple[int, ...] = ()
    # Why an earlier worker chose the engine, which this one must use too.
    engine_reason: str = ""
    # Shapes to tune before the worker is ready.
    warm: Shapes = ()
    quarantines: tuple[Quarantine, ...] = ()
    preload_seconds: float = 0.0


@dataclass(frozen=True)
class Warmed:
    """A worker has tuned the next of its `warm` shapes, or failed to."""

    failure: str | None


@dataclass(frozen=True)
class Ready:
    """A worker can take tasks, or a front end is listening."""


@dataclass(frozen=True)
class Cleared:
    """A suspected problem has succeeded."""

    key: str


@dataclass(frozen=True)
class Failed:
    """A child's last message."""

    cause: str
    device_lost: bool = False


@dataclass(frozen=True)
class Connect:
    """To a front end and to a worker, each with its end of a new socket between them."""

    process_index: int
    worker: WorkerInfo


@dataclass(frozen=True)
class WorkerStuck:
    """To a front end: the worker will answer no more, but may write to its buffers until `WorkerExited`."""

    device: int
    why: str


@dataclass(frozen=True)
class WorkerExited:
    """To a front end: the device's worker has ended, and touches no buffer any more."""

    device: int
    why: str


@dataclass(frozen=True)
class Listen:
    """To a front end: it has been connected to every worker, and may take requests."""


@dataclass(frozen=True)
class Drain:
    """To a front end: finish the requests in progress, and exit."""
