"""A complex convolution as one real convolution with twice the channels."""

from dataclasses import dataclass, replace

from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.rewrites.script import Script
from convserve.server.engines.views import View


@dataclass(frozen=True)
class ComplexAsReal:
    """Takes channels-last operands, whose interleaved parts already are real channels.

    Each filter element becomes the block [[re, -im], [im, re]]. Its transpose is the block of the conjugate,
    so the real dgrad is the complex adjoint.
    """

    def write(self, problem: Convolution, script: Script) -> None:
        real = problem.dtype.real
        inner = replace(
            problem,
            dtype=real,
            out_dtype=real,
            channels=2 * problem.channels,
            filters=2 * problem.filters,
            plain_transpose=False,
        )
        blocks = script.scratch(inner.spec(Role.W), Role.W)

        def entry(row: int, column: int) -> View:
            return blocks.split(-1, problem.group_channels).select(-1, column).split(0, problem.filters).select(1, row)

        def parts(filter_: View) -> tuple[View, View]:
            return filter_.as_real().select(-1, 0), filter_.as_real().select(-1, 1)

        if problem.direction is Direction.WGRAD:
            dy, x, dw = script.operands
            script.solve(inner, (dy, x, blocks))
            re, im = parts(dw)
            script.copy(re, entry(1, 1), addend=entry(0, 0))
            script.copy(im, entry(0, 1), addend=entry(1, 0), negate=True)
        else:
            data, w, *rest = script.operands
            re, im = parts(w)
            script.copy(entry(0, 0), re)
            script.copy(entry(1, 1), re)
            script.copy(entry(0, 1), im, negate=not problem.plain_transpose)
            script.copy(entry(1, 0), im, negate=problem.plain_transpose)
            script.solve(inner, (data, blocks, *rest))

    def __str__(self) -> str:
        return "complex as real"
