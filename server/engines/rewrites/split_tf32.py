"""A float32 convolution as one TF32 convolution with three times the terms."""

from dataclasses import dataclass, replace

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.base import Note
from convserve.server.engines.rewrites.repack import Repack
from convserve.server.engines.rewrites.script import Script
from convserve.server.engines.views import View

# Below these, the copies or their launches cost more than tensor cores save.
_MIN_OPERATIONS_PER_BYTE, _MIN_OPERATIONS = 48, 2**27
_MIN_CHANNELS = 8
# The axis that is summed over, in the grouped views of the first and the second operand.
_SUMMED_AXES = {Direction.FORWARD: (2, 2), Direction.DGRAD: (2, 1), Direction.WGRAD: (0, 0)}


@dataclass(frozen=True)
class SplitTf32(Repack):
    """If a1 is what TF32 keeps of a, and a2 the rest, then ab is a2 b1 + a1 b2 + a1 b1 to within 2**-18, bar underflow.

    So along the summed axis, the first operand becomes (a2, a1, a1) and the second (b1, b2, b1).
    """

    def inner(self, problem: Convolution) -> Convolution:
        inner = super().inner(problem)
        if problem.direction is Direction.FORWARD:
            return replace(inner, channels=3 * inner.channels)
        if problem.direction is Direction.DGRAD:
            return replace(inner, filters=3 * inner.filters)
        return replace(inner, batch=3 * inner.batch)

    def write(self, problem: Convolution, script: Script) -> None:
        script.notes.add(Note.SPLIT_TF32)
        super().write(problem, script)

    def _destination(self, inner: Convolution, role: Role, staged: View) -> tuple[View, tuple[int, int] | None]:
        if (position := inner.input_roles.index(role)) > 1:
            return staged, None
        axis = _SUMMED_AXES[inner.direction][position]
        thirds = staged.split(axis, 3)
        step = thirds.strides[axis]
        return thirds.select(axis, 2), (-2 * step, -step) if position else (-step, -2 * step)

    def __str__(self) -> str:
        return f"{super().__str__()}, three TF32 products"


def may_gain_from_tf32(problem: Convolution) -> bool:
    copied = sum(problem.spec(role).nbytes for role in problem.input_roles[:2] if role is not Role.W)
    return (
        problem.dtype is problem.out_dtype is DType.FLOAT32
        and min(problem.group_channels, problem.group_filters) >= _MIN_CHANNELS
        and problem.operations >= max(_MIN_OPERATIONS_PER_BYTE * copied, _MIN_OPERATIONS)
    )
