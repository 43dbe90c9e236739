"""The limits that follow a device's size, and what a request counts against them.

The limits on host memory are in `requests/staging.py`, and the quotas in `jobs/uploads.py` and `programs/store.py`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import TooLargeError
from convserve.core.options import Policy, Precision
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Problem
from convserve.core.units import format_bytes
from convserve.server.common.config import Config

_WORKSPACE_LIMIT = 4 * 2**30
_CPU_OPERATIONS, _GPU_OPERATIONS = 1e13, 1e14
# A minimum charge makes resident_bytes bound the number of tensors too.
_MIN_RESIDENT_CHARGE = 512


@dataclass(frozen=True)
class DeviceLimits:
    """Each field is named after its setting."""

    workspace_limit: int
    resident_bytes: int
    tensor_bytes: int
    request_operations: float

    @staticmethod
    def of(config: Config, capacity: int, on_host: bool) -> "DeviceLimits":
        defaults = {
            # A power of two, so that machines whose memory differs a little share signatures.
            "workspace_limit": min(_WORKSPACE_LIMIT, 2 ** ((capacity // 4).bit_length() - 1)),
            "resident_bytes": capacity // (4 if on_host else 2),
            "tensor_bytes": capacity // (2 if on_host else 1),
            "request_operations": _CPU_OPERATIONS if on_host else _GPU_OPERATIONS,
        }
        given = {name: value for name in defaults if (value := getattr(config, name)) is not None}
        return DeviceLimits(**defaults | given)

    def check(self, largest_tensor_bytes: int, operations: float) -> None:
        if largest_tensor_bytes > self.tensor_bytes:
            raise TooLargeError(
                f"an operand or result takes {format_bytes(largest_tensor_bytes)}, "
                f"and the server's tensor_bytes limit is {format_bytes(self.tensor_bytes)}"
            )
        if operations > self.request_operations:
            raise TooLargeError(too_many_operations("the request", operations, self.request_operations))

    def check_problem(self, problem: Problem, policy: Policy) -> None:
        self.check(max(spec.nbytes for spec in (*problem.inputs, problem.output)), min_operations([problem], policy))


def too_many_operations(subject: str, operations: float, limit: float) -> str:
    return f"{subject} takes {operations:.3g} operations, and the server's request_operations limit is {limit:.3g}"


def min_operations(problems: Iterable[Problem | Pooling], policy: Policy) -> float:
    """Counts sums of products, or an FFT's operations where the policy allows one and they are fewer."""
    return sum(min(each.operations, _by_fft(each, policy)) for each in problems)


def _by_fft(problem: Problem | Pooling, policy: Policy) -> float:
    if not isinstance(problem, Convolution) or problem.dtype.is_integer or policy.precision is Precision.DIRECT:
        return math.inf
    size, filters = math.prod(problem.padded_size), problem.filters * problem.group_channels
    transforms = problem.batch * (problem.channels + problem.filters) + filters
    return size * (5 * math.log2(size + 1) * transforms + 8 * problem.batch * filters)


def require_room(spec: TensorSpec, held_bytes: int, budget: int) -> None:
    if held_bytes + resident_charge(spec) > budget:
        raise TooLargeError(
            f"a tensor of {format_bytes(spec.nbytes)} does not fit beside the {format_bytes(held_bytes)} "
            f"already resident: the server's resident_bytes limit is {format_bytes(budget)}"
        )


def resident_charge(spec: TensorSpec) -> int:
    """What a tensor counts against the resident_bytes limit."""
    return max(spec.nbytes, _MIN_RESIDENT_CHARGE)
