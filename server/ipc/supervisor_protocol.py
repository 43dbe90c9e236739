"""What the supervisor and its children tell each other, pickled, over a socket each. Its end tells a child to exit."""

from dataclasses import dataclass

from convserve.core.options import Policy
from convserve.core.problem import Problem
from convserve.server.common.config import Config
from convserve.server.common.engine_info import EngineInfo
from convserve.server.faults.history import Quarantine
from convserve.server.limits import DeviceLimits

Shapes = tuple[tuple[Problem, Policy], ...]


@dataclass(frozen=True)
class WorkerConfig:
    """The first message to a worker. It is later sent `Connect` and `Quarantine`."""

    config: Config
    device: int
    # Inherited: the device's metrics and the arena. With none, the worker ends once it has sent `WorkerInfo`.
    descriptors: tuple[int, ...] = ()
    # Why an earlier worker chose the engine that this one is held to.
    engine_reason: str = ""
    # Tuned before it is ready.
    warm: Shapes = ()
    quarantines: tuple[Quarantine, ...] = ()
    preload_seconds: float = 0.0


@dataclass(frozen=True)
class WorkerInfo:
    """From a worker that has opened its device."""

    device: int
    engine: EngineInfo
    engine_reason: str
    limits: DeviceLimits
    # Starts the id of each of its tensors, and of no other worker's.
    worker_id: str
    computes_float64: bool = True


@dataclass(frozen=True)
class Warmed:
    """The next of a worker's shapes."""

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

    row: int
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
    """To a front end that has been joined to every worker."""


@dataclass(frozen=True)
class Drain:
    """To a front end."""
