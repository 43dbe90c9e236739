"""Moves a problem's operands into the signals that are transformed, and its result out of them.

A signal is a whole plane, or one block of it (overlap-save). Blocks are each a sample of a forward convolution with no
padding, so the filter's transform is only as long as a block, and no length has to fit the data.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.device import Device
from convserve.server.engines.fourier import fast_length
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Index, flattened, variable
from convserve.server.engines.loops.kernel import Kernel, Launcher, Store
from convserve.server.engines.loops.leaves import Access, Guard
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View, channels_first

# Takes the addresses of an operand and of its signals.
Mover = Callable[[int, int], None]

# A block spans between these many filters, where the lengths that cuFFT transforms in one pass allow.
_MIN_SPANS, _MAX_SPANS = 3, 16
_LONGEST_LINE, _LONGEST_SIDE = 16384, 1024
# A block's results are a multiple of this along an axis, so that they can be copied as vectors.
_ALIGNED_RESULTS = 8


class Signals(NamedTuple):
    # What the signals' spectra compute.
    problem: Convolution
    size: Shape
    movers: dict[Role, Mover]


def whole_signals(device: Device, problem: Convolution, size: Shape) -> Signals:
    movers = {}
    for role in (*problem.input_roles, problem.output_role):
        signal, operand = _signal_view(problem, role, size), _operand_view(problem, role)
        if role is problem.output_role:
            movers[role] = _reader(device, Copy(operand.as_real(), signal.as_real()))
        else:
            movers[role] = _writer(device, _signal_spec(problem, role, size), Copy(signal.as_real(), operand.as_real()))
    return Signals(problem, size, movers)


def block_signals(
    device: Device, problem: Convolution, size: Shape, launcher: Callable[[Kernel], Launcher], cleanup: ExitStack
) -> Signals:
    inner = in_blocks(problem, size)
    gather, scatter = (cleanup.enter_context(closing(launcher(each))) for each in _block_kernels(problem, size))
    signal, w = (
        each.split(0, problem.groups) for each in (_signal_view(inner, Role.W, size), _operand_view(problem, Role.W))
    )
    if problem.direction is Direction.DGRAD:
        w = w.move(1, 2)[[slice(None)] * 3 + [slice(None, None, -1)] * problem.rank]
    copies = [Copy(signal.as_real(), w.as_real())]
    if problem.dtype.is_complex and problem.direction is Direction.DGRAD and not problem.plain_transpose:
        copies.append(Copy(signal.as_real().select(-1, 1), w.as_real().select(-1, 1), negate=True))
    movers: dict[Role, Mover] = {
        Role.X: lambda *addresses: gather.run(addresses),
        Role.W: _writer(device, _signal_spec(inner, Role.W, size), *copies),
        Role.Y: lambda *addresses: scatter.run(addresses),
    }
    return Signals(inner, size, movers)


def block_sizes(problem: Convolution) -> list[Shape]:
    """The powers of two that overlap least, and the lengths that do so with a factor of 3 or 5 too."""
    if problem.direction is Direction.WGRAD or max(problem.stride) > 1:
        return []
    results = problem.extents(problem.output_role)[2]
    longest = _LONGEST_LINE if sum(count > 1 for count in results) == 1 else _LONGEST_SIDE

    def best(count: int, span: int, odd_parts: Shape) -> int:
        whole, least = fast_length(count + span - 1), _MIN_SPANS * span
        most = min(max(min(_MAX_SPANS * span, longest), longest // 8, 2 * least), whole - 1)
        lengths = [odd << power for odd in odd_parts for power in range(5, 31) if least <= odd << power <= most]
        return min(lengths, key=lambda length: (-(-count // _step(length, span)) * length, length), default=whole)

    sizes = (tuple(best(*axis, odd) for axis in zip(results, problem.span, strict=True)) for odd in ((1,), (1, 3, 5)))
    return [size for size in dict.fromkeys(sizes) if in_blocks(problem, size).batch > problem.batch]


def in_blocks(problem: Convolution, size: Shape) -> Convolution:
    """dgrad is a forward convolution of dy with the reversed filter."""
    is_dgrad = problem.direction is Direction.DGRAD
    return replace(
        problem,
        direction=Direction.FORWARD,
        batch=problem.batch * math.prod(_counts(problem, size)),
        channels=problem.filters if is_dgrad else problem.channels,
        filters=problem.channels if is_dgrad else problem.filters,
        x_size=size,
        padding=((0, 0),) * problem.rank,
        data_storage=StorageOrder.CHANNELS_FIRST,
        plain_transpose=False,
    )


def window(problem: Convolution, role: Role) -> list[slice]:
    """The slices of the zero-padded signals that hold an operand's elements."""
    starts = [before if role is Role.X else 0 for before, _ in problem.padding]
    steps = {Role.X: (1,) * problem.rank, Role.W: problem.dilation, Role.Y: problem.stride}[role]
    axes = zip(starts, problem.extents(role)[2], steps, strict=True)
    return [slice(at, at + (count - 1) * step + 1, step) for at, count, step in axes]


def _step(length: int, span: int) -> int:
    """The results that are kept of a block along an axis."""
    valid = length - span + 1
    return valid - valid % _ALIGNED_RESULTS if valid >= max(length // 2, 2 * _ALIGNED_RESULTS) else valid


def _steps(problem: Convolution, size: Shape) -> list[int]:
    axes = zip(problem.extents(problem.output_role)[2], size, problem.span, strict=True)
    return [count if count <= length - span + 1 else _step(length, span) for count, length, span in axes]


def _counts(problem: Convolution, size: Shape) -> list[int]:
    results = problem.extents(problem.output_role)[2]
    return [-(-count // step) for count, step in zip(results, _steps(problem, size), strict=True)]


def _block_kernels(problem: Convolution, size: Shape) -> tuple[Kernel, Kernel]:
    """One cuts the source into blocks, and one joins the blocks' results. Their buffers are operand and signals."""
    source, result = problem.input_roles[0], problem.output_role
    steps, counts, parts = _steps(problem, size), _counts(problem, size), 1 + problem.dtype.is_complex
    befores = [before for before, _ in problem.padding]
    if problem.direction is Direction.DGRAD:
        befores = [span - 1 - before for span, before in zip(problem.span, befores, strict=True)]
    stored, working = problem.dtype.real, problem.dtype.accumulator.real
    if problem.dtype is DType.COMPLEX64:
        # The kernels only move bits, and do so faster with both parts as one element.
        stored, working, parts = DType.FLOAT64, DType.FLOAT64, 1

    def kernel(role: Role, shape: Shape) -> Kernel:
        loops = [variable(f"i{axis}", extent) for axis, extent in enumerate((*shape, parts))]
        n, *indexes, part = (Index.of(loop) if loop.extent > 1 else Index() for loop in loops)
        _, channels, extents = problem.extents(role)
        if role is source:
            blocks, (channel, *within) = indexes[: problem.rank], indexes[problem.rank :]
            pixel = [
                b * step + at + -before for b, step, at, before in zip(blocks, steps, within, befores, strict=True)
            ]
        else:
            channel, *pixel = indexes
            blocks = [at // step for at, step in zip(pixel, steps, strict=True)]
            within = [at % step for at, step in zip(pixel, steps, strict=True)]
        is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
        place = flattened([n, *pixel, channel] if is_last else [n, channel, *pixel], problem.spec(role).shape)
        operand = Access(0, stored, place * parts + part, leaves.needed_guards(map(Guard, pixel, extents)))
        signals = (problem.batch, *counts, channels, *size, parts)
        signal = Access(1, working, flattened([n, *blocks, channel, *within, part], signals))
        buffers = TensorSpec(stored, (problem.spec(role).size * parts,)), TensorSpec(working, (math.prod(signals),))
        store = Store(signal, leaves.load(operand)) if role is source else Store(operand, leaves.load(signal))
        return Kernel(buffers, tuple(loop for loop in loops if loop.extent > 1), (store,))

    _, channels, extents = problem.extents(result)
    cut = kernel(source, (problem.batch, *counts, problem.extents(source)[1], *size))
    return cut, kernel(result, (problem.batch, channels, *extents))


def _signal_spec(problem: Convolution, role: Role, size: Shape) -> TensorSpec:
    return TensorSpec(problem.dtype.accumulator, (*problem.extents(role)[:2], *size))


def _signal_view(problem: Convolution, role: Role, size: Shape) -> View:
    return View.dense(_signal_spec(problem, role, size))[[slice(None)] * 2 + window(problem, role)]


def _operand_view(problem: Convolution, role: Role) -> View:
    return channels_first(View.dense(problem.spec(role)), problem.storage(role))


def _writer(device: Device, signals: TensorSpec, *copies: Copy) -> Mover:
    copiers = [(device.copier(copy), copy.target.offset, copy.source.offset) for copy in copies]

    def write(operand: int, signal: int) -> None:
        device.fill(signal, 0, signals.nbytes)
        for copier, to, start in copiers:
            copier(signal + to, operand + start, 0)

    return write


def _reader(device: Device, copy: Copy) -> Mover:
    copier = device.copier(copy)
    return lambda operand, signal: copier(operand + copy.target.offset, signal + copy.source.offset, 0)
