"""The product of spectra that a convolution becomes, by the kernel of `spectra.cu`."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant
from convserve.server.engines.fourier import planes

# With fewer, a thread that took several would leave the GPU partly idle.
_MANY_RESULTS = 2**20


class _Operand(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), *((name, ctypes.c_int64) for name in "gpqj"))


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, _Operand) for name in ("result", "left", "right")),
        *(
            (name, ctypes.c_int64)
            for name in ("frequencies", "groups", "ps", "qs", "js", "conjugate_left", "conjugate_right")
        ),
        ("scale", ctypes.c_double),
    )


class Product(NamedTuple):
    """result[g, p, q] is the sum over j of left[g, p, j] * right[g, q, j], where each element is a plane."""

    # The roles of the result, the left operand and the right operand.
    roles: tuple[Role, Role, Role]
    # Sizes and strides are along g, p, q and j. Strides count planes.
    sizes: Shape
    strides: Mapping[Role, Shape]
    conjugated: frozenset[Role]
    # The roles whose transform runs with the inverse's sign.
    inverted: frozenset[Role]

    @staticmethod
    def of(problem: Convolution) -> "Product":
        k, c = problem.group_filters, problem.group_channels
        sizes = {"g": problem.groups, "n": problem.batch, "k": k, "c": c}
        strides = {
            Role.X: {"n": problem.channels, "g": c, "c": 1},
            Role.W: {"g": k * c, "k": c, "c": 1},
            Role.Y: {"n": problem.filters, "g": k, "k": 1},
        }
        roles, axes = {
            Direction.FORWARD: ((Role.Y, Role.W, Role.X), "gknc"),
            Direction.DGRAD: ((Role.X, Role.W, Role.Y), "gcnk"),
            Direction.WGRAD: ((Role.W, Role.Y, Role.X), "gkcn"),
        }[problem.direction]
        by_role = {role: tuple(strides[role].get(axis, 0) for axis in axes) for role in roles}
        return Product(roles, tuple(sizes[axis] for axis in axes), by_role, *map(frozenset, _signs(problem)))


def _signs(problem: Convolution) -> tuple[set[Role], set[Role]]:
    """Which spectra are conjugated, and which transforms are inverse ones.

    A correlation reverses one operand. That conjugates a real signal's spectrum; a complex signal takes the inverse
    transform instead, and conjugating that spectrum gives the forward transform of the signal's conjugate.
    """
    result = {problem.output_role}
    if problem.direction is Direction.FORWARD:
        return (set(), result | {Role.W}) if problem.dtype.is_complex else ({Role.W}, result)
    if problem.direction is Direction.DGRAD:
        is_adjoint = problem.dtype.is_complex and not problem.plain_transpose
        return ({Role.W}, result | {Role.W}) if is_adjoint else (set(), result)
    return ({Role.X}, result | {Role.X, Role.Y}) if problem.dtype.is_complex else ({Role.Y}, result)


def multiplier(
    kernels: Kernels, problem: Convolution, frequencies: int, scale: float
) -> Callable[[Mapping[Role, int]], None]:
    roles, sizes, strides, conjugated, _ = Product.of(problem)
    flags = (role in conjugated for role in roles[1:])
    arguments = _Arguments(*((None, *strides[role]) for role in roles), frequencies, *sizes, *flags, scale)
    real = problem.dtype.accumulator.real
    results = frequencies * planes(problem, roles[0])
    variant = Variant("cufft/spectra.cu", real, real, vector_width=4 if results >= _MANY_RESULTS else 1)
    launch = kernels.launcher(variant, "multiply", -(-results // (variant.vector_width * THREADS)), arguments)

    def run(spectra: Mapping[Role, int]) -> None:
        arguments.result.start, arguments.left.start, arguments.right.start = (spectra[role] for role in roles)
        launch()

    return run
