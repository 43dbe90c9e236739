"""The product of spectra that a convolution becomes, by the kernel of `spectra.cu`."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.cudnn.kernels import THREADS, Kernels, Variant
from convserve.server.engines.fourier import planes


class _Operand(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), *((name, ctypes.c_int64) for name in "gpqj"))


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, _Operand) for name in ("result", "left", "right")),
        *((name, ctypes.c_int64) for name in ("frequencies", "groups", "ps", "qs", "js", "conjugate")),
        ("scale", ctypes.c_double),
    )


class Product(NamedTuple):
    """result[g, p, q] is the sum over j of left[g, p, j] * right[g, q, j], where each element is a plane."""

    # Of the result, the left operand and the right one.
    roles: tuple[Role, Role, Role]
    # Along g, p, q and j. Strides count planes.
    sizes: Shape
    strides: Mapping[Role, Shape]
    conjugates_left: bool

    @staticmethod
    def of(problem: Convolution) -> "Product":
        k, c = problem.group_filters, problem.group_channels
        sizes = {"g": problem.groups, "n": problem.batch, "k": k, "c": c}
        strides = {
            Role.X: {"n": problem.channels, "g": c, "c": 1},
            Role.W: {"g": k * c, "k": c, "c": 1},
            Role.Y: {"n": problem.filters, "g": k, "k": 1},
        }
        roles, axes, conjugate = {
            Direction.FORWARD: ((Role.Y, Role.W, Role.X), "gknc", True),
            Direction.DGRAD: ((Role.X, Role.W, Role.Y), "gcnk", False),
            Direction.WGRAD: ((Role.W, Role.Y, Role.X), "gkcn", True),
        }[problem.direction]
        by_role = {role: tuple(strides[role].get(axis, 0) for axis in axes) for role in roles}
        return Product(roles, tuple(sizes[axis] for axis in axes), by_role, conjugate)


def multiplier(
    kernels: Kernels, problem: Convolution, frequencies: int, scale: float
) -> Callable[[Mapping[Role, int]], None]:
    roles, sizes, strides, conjugate = Product.of(problem)
    arguments = _Arguments(*((None, *strides[role]) for role in roles), frequencies, *sizes, conjugate, scale)
    real, blocks = problem.dtype.accumulator, -(-frequencies * planes(problem, roles[0]) // THREADS)
    launch = kernels.launcher(Variant("spectra.cu", real, real), "multiply", blocks, arguments)

    def run(spectra: Mapping[Role, int]) -> None:
        arguments.result.start, arguments.left.start, arguments.right.start = (spectra[role] for role in roles)
        launch()

    return run
