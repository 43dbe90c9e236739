"""The seam between service and executor: plain values and staging buffers."""

from dataclasses import dataclass

from convserve.core.dtypes import TensorSpec
from convserve.core.geometry import Operation
from convserve.core.options import Policy
from convserve.core.problem import Problem
from convserve.server.algo_cache import Trial
from convserve.server.staging import HostBuffer

# Staged bytes, or the id of a resident tensor.
Place = HostBuffer | str


@dataclass(frozen=True)
class Step:
    operation: Operation
    policy: Policy
    inputs: tuple[Place, ...]
    # None keeps the result resident.
    output: HostBuffer | None


@dataclass(frozen=True)
class Compute:
    """Gives one `Result` per step. An input that several steps share is uploaded once."""

    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Transfer:
    """Puts or fetches a resident tensor, and gives one `Result`."""

    spec: TensorSpec
    source: Place
    # None keeps the tensor resident.
    output: HostBuffer | None


@dataclass(frozen=True)
class Tune:
    """Gives a `Ranking`."""

    problem: Problem
    policy: Policy
    # Stops at the choice, and leaves the losers unchecked.
    chosen_only: bool


Task = Compute | Transfer | Tune


@dataclass(frozen=True)
class Result:
    tensor_id: str | None
    algorithm_id: str = ""
    algorithm: str = ""
    cache_hit: bool = False
    queue_seconds: float = 0.0
    tuning_seconds: float = 0.0
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0


@dataclass(frozen=True)
class Ranking:
    trials: tuple[Trial, ...]
    chosen_id: str
    cache_hit: bool
