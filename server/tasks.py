"""What a front end asks of a worker, and what it gets back.

A task does not say where its tensors are, so both sides can cache it between requests. They come with each request, as
a list of operands that holds the inputs and the results.
"""

import math
import secrets
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import TensorNotFoundError
from convserve.core.geometry import Operation
from convserve.core.options import Policy
from convserve.core.problem import Problem
from convserve.server.algo_cache import Trial
from convserve.server.common.engine_info import EngineInfo
from convserve.server.limits import DeviceLimits


@dataclass(frozen=True)
class ComputeStep:
    """One convolution or softmax. `inputs` and `output` are positions among the operands."""

    operation: Operation
    policy: Policy
    inputs: tuple[int, ...]
    # None keeps the result resident.
    output: int | None


@dataclass(frozen=True)
class Compute:
    """Gives one `Result` per step. An input that several steps share is uploaded once."""

    steps: tuple[ComputeStep, ...]


@dataclass(frozen=True)
class Transfer:
    """Copies the first operand to the second, or with no second makes it resident. Gives one `Result`."""

    spec: TensorSpec


@dataclass(frozen=True)
class Tune:
    """Gives a `Ranking`."""

    problem: Problem
    policy: Policy
    # Stops at the choice, and leaves the losers unchecked.
    chosen_only: bool


@dataclass(frozen=True)
class RunProgram:
    """The operands are the inputs, then the outputs unless they are kept. Gives a `Result` for each output."""

    path: str
    name: str
    digest: str
    inputs: tuple[TensorSpec, ...]
    policy: Policy
    max_batch: int
    keep: bool
    # Whether it may be padded or split to a batch size that is ready, while its own is prepared in the background.
    takes_any_size: bool = True

    @cached_property
    def batch(self) -> int:
        """The size of the first axis, if all inputs have the same. 0 if not, or if it must run at exactly its shape."""
        sizes = {spec.shape[0] if spec.shape else 0 for spec in self.inputs}
        return sizes.pop() if len(sizes) == 1 and self.takes_any_size and not self.policy.deterministic else 0

    @cached_property
    def key(self) -> str:
        """Equal for the calls that run the same executable."""
        return f"{self.digest} {[spec.shape for spec in self.inputs]} {self.policy}"

    @cached_property
    def sample_key(self) -> str:
        """Equal for the calls that differ only in their batch."""
        return f"any batch of {self.with_batch(1).key}" if self.batch else self.key

    @cached_property
    def input_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.inputs)

    def with_batch(self, batch: int) -> "RunProgram":
        return replace(self, inputs=tuple(TensorSpec(spec.dtype, (batch, *spec.shape[1:])) for spec in self.inputs))


@dataclass(frozen=True)
class WarmProgram:
    """Prepares a call of a program that is about to be stored. It has no operands, and gives no `Result`."""

    call: RunProgram
    # Where its file will be moved to.
    final_path: str
    # Whether the batch sizes for dynamic batching are prepared too.
    for_batching: bool
    # If given, it is prepared only where the earlier version is ready for this call.
    earlier_call: RunProgram | None = None


Task = Compute | Transfer | Tune | RunProgram | WarmProgram


class TaskContext(NamedTuple):
    """What differs between two requests for the same task, apart from the operands."""

    # By time.monotonic(), which all processes share.
    submitted: float = 0.0
    wants_stats: bool = False
    # Only these samples of the first input are read, and of the output written. A transfer's samples are bytes.
    samples: tuple[int, int] | None = None
    # The client's identity. The task may use only that identity's resident tensors, and makes new ones for it.
    owner: str = ""
    request_id: str = ""
    # By time.monotonic(). The task is not started after this.
    deadline: float = math.inf
    # A batch job's tasks give way to requests.
    is_job: bool = False
    # If not, the task ends once its work is enqueued, and is not timed. No operand may then be in host memory.
    waits: bool = True


class Result(NamedTuple):
    tensor_id: str | None = None
    algorithm_id: str = ""
    algorithm: str = ""
    cache_hit: bool = False
    # What the algorithm took when it was tuned.
    expected_seconds: float | None = None
    queue_seconds: float = 0.0
    tuning_seconds: float = 0.0
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0
    batch_size: int = 0


@dataclass(frozen=True)
class Ranking:
    trials: tuple[Trial, ...]
    chosen_id: str
    resident_id: str
    cache_hit: bool


@dataclass(frozen=True)
class WorkerInfo:
    """From a worker that has opened its device."""

    device: int
    engine: EngineInfo
    engine_reason: str
    limits: DeviceLimits
    # The start of each of its tensors' ids, and of no other worker's.
    worker_id: str
    computes_float64: bool = True
    # In hexadecimal, if clients can have arrays on the device.
    gpu_uuid: str = ""


def new_tensor_id(worker_id: str, spec: TensorSpec) -> str:
    """The id holds the worker's id and the spec, so that a front end can route and validate by itself."""
    return f"{worker_id}-{secrets.token_hex(16)}/{spec.dtype}/{'x'.join(map(str, spec.shape))}"


def worker_id_of(tensor_id: str) -> str:
    return tensor_id.partition("-")[0]


def spec_of_id(tensor_id: str) -> TensorSpec:
    """Only the worker knows whether the tensor exists."""
    try:
        return _parse_spec(tensor_id.partition("/")[2])
    except ValueError:
        raise TensorNotFoundError("no resident tensor has this id, and none ever had") from None


@lru_cache(maxsize=1024)
def _parse_spec(text: str) -> TensorSpec:
    dtype, shape = text.split("/")
    sizes = tuple(map(int, shape.split("x"))) if shape else ()
    if len(text) > 1024 or not all(0 <= size < 2**63 for size in sizes):
        raise ValueError
    return TensorSpec(DType(dtype), sizes)
