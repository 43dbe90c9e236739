"""Checks a generated kernel against its meaning in NumPy, at sampled points of test data between guard bands."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from typing import Any
from weakref import WeakSet

import numpy as np

from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.core.expressions import Expr
from convserve.server.engines.base import EngineError
from convserve.server.engines.device import Device
from convserve.server.engines.loops.evaluation import Evaluation
from convserve.server.engines.loops.indexes import Atom, Index
from convserve.server.engines.loops.kernel import Kernel, count_of
from convserve.server.engines.loops.leaves import Access
from convserve.server.faults.guard import FaultGuard
from convserve.server.memory.pool import MemoryPool
from convserve.server.tuning.harness import GUARD_BYTES, repeat_pattern

_COMPILER_POLL_SECONDS = 0.002
# An odd prime, so that a wrong offset finds another value.
_PERIOD = 8191
_MAX_POINTS, _MIN_POINTS, _TERMS_FOR_ALL_POINTS = 256, 3, 2**14
_PAGE_BYTES = 2**18
# Not that of the inputs' guard bands, which a kernel that runs past both ends would copy.
_TARGET_GUARD_BYTE = 0xA5
# Relative: the rounding of a stored element, and what a GPU's functions and its order of summation may add to a step.
_ROUNDING = {DType.FLOAT16: 2**-10, DType.BFLOAT16: 2**-7, DType.FLOAT32: 2**-22, DType.FLOAT64: 2**-51}
_STEP_ERROR = {DType.FLOAT32: 2e-6, DType.FLOAT64: 4e-15}
_PERTURBED_RUNS, _SPREAD_FACTOR = 6, 8
_EXACT = frozenset(("load", "literal", "cast", "floor", "ceil", "round"))


class KernelChecker:
    def __init__(self, device: Device, memory: MemoryPool) -> None:
        self._device = device
        self._memory = memory
        # A kernel's tables may be large, so it is remembered only while a program holds it.
        self._passed: WeakSet[Kernel] = WeakSet()

    def start(self, kernels: Iterable[Kernel]) -> Generator[None, None, dict[Kernel, Future[None]]]:
        """Starts to compile, side by side, the kernels that need a check. It yields after each."""
        started = {}
        for kernel in kernels:
            if kernel not in self._passed and (future := self._device.precompile(kernel)):
                started[kernel] = future
            yield
        return started

    def check(self, kernel: Kernel, compiled: Future[None], guard: FaultGuard) -> Generator[None, None, None]:
        """Yields while the compiler works. Raises EngineError if the kernel is wrong."""
        while not wait([compiled], _COMPILER_POLL_SECONDS).done:
            yield
        compiled.result()
        guard.begin()
        if fault := find_fault(self._device, self._memory, kernel):
            raise EngineError(f"a generated kernel {fault}, so the program is not run")
        self._passed.add(kernel)


def find_fault(device: Device, memory: MemoryPool, kernel: Kernel) -> str | None:
    random = np.random.default_rng(0)
    patterns = [_pattern(random, spec) for spec in kernel.buffers]
    with ExitStack() as cleanup:
        addresses = []
        for spec, pattern in zip(kernel.buffers, patterns, strict=True):
            block = memory.allocate(spec.nbytes + 2 * GUARD_BYTES)
            cleanup.callback(memory.free, block)
            addresses.append(block.address + GUARD_BYTES)
            repeat_pattern(device, addresses[-1], spec.nbytes, pattern)
        cleanup.callback(device.synchronize)
        bands = [addresses[at] + step for at in kernel.targets for step in (-GUARD_BYTES, kernel.buffers[at].nbytes)]
        for band in bands:
            device.fill(band, _TARGET_GUARD_BYTE, GUARD_BYTES)
        cleanup.enter_context(closing(device.launcher(kernel))).run(addresses)
        for band in bands:
            if (_download(device, band, TensorSpec(DType.UINT8, (GUARD_BYTES,))) != _TARGET_GUARD_BYTE).any():
                return "writes outside its buffers"
        reference = _Reference(kernel, _points(random, kernel), patterns, random)
        for (target, _), runs in zip(kernel.stores, reference.stored_values(), strict=True):
            offsets, is_stored = reference.index(target.offset), reference.holds(target.guards)
            runs, offsets, is_stored, _ = np.broadcast_arrays(runs, offsets, is_stored, reference.errors)
            assert isinstance(target.source, int)
            wanted = offsets[0][is_stored[0]]
            actual = _elements(device, addresses[target.source], kernel.buffers[target.source], wanted)
            if count := _count_wrong(target, actual, runs[:, is_stored[0]]):
                return f"gives {count} wrong numbers of {actual.size}"
    return None


class _Reference(Evaluation):
    """Along the first axis, one exact run and others in which each step errs a little.

    Their spread shows how far a right kernel may differ, which is far after a cancellation or a floor.
    """

    def __init__(
        self, kernel: Kernel, points: Mapping[Atom, Array], patterns: Sequence[Array], random: np.random.Generator
    ) -> None:
        super().__init__(kernel, points)
        self._patterns, self._random = patterns, random
        rank = 2 + len(self.variables) - len(points)
        self.errors = np.array([0, 1, -1, *[1] * (_PERTURBED_RUNS - 2)]).reshape((-1,) + (1,) * (rank - 1))

    def read(self, buffer: int, offset: Index, is_guarded: bool) -> Array:
        pattern = self._patterns[buffer]
        return np.asarray(pattern[self.index(offset) % len(pattern)])

    def adjust(self, expr: Expr, value: Any) -> Any:
        if expr.dtype not in _STEP_ERROR or expr.function in _EXACT:
            return value
        errors = self.errors.astype(expr.dtype.numpy)
        errors[3:] *= self._random.uniform(-1, 1, errors[3:].shape)
        return value * (1 + errors * _STEP_ERROR[expr.dtype])


def _count_wrong(target: Access, actual: Array, runs: Array) -> int:
    with np.errstate(all="ignore"):
        got, rounded = actual.astype(np.float64), runs.astype(target.dtype.numpy).astype(np.float64)
        exact = rounded[0]
        spread = np.abs(rounded - exact).max(0)
        # The kernel's errors add up in another way than any one run's, so no spread counts as less than the median.
        typical = np.median(spread[np.isfinite(spread)]) if np.isfinite(spread).any() else 0
        allowed = _SPREAD_FACTOR * np.maximum(spread, typical) + _ROUNDING.get(target.dtype, 0) * (
            np.abs(exact) + 2**-14
        )
        is_like_a_run = ((got == rounded) | (np.isnan(got) & np.isnan(rounded))).any(0)
        is_ill_defined = np.isfinite(rounded).any(0) & ~np.isfinite(rounded).all(0)
        return int(np.count_nonzero(~(is_like_a_run | is_ill_defined | (np.abs(got - exact) <= allowed))))


def _pattern(random: np.random.Generator, spec: TensorSpec) -> Array:
    count = min(spec.size, _PERIOD)
    if spec.dtype.is_real_float:
        # Mostly positive, so that roots and logarithms are mostly numbers.
        return (random.standard_normal(count) + 0.75).astype(spec.dtype.numpy)
    return random.integers(0, 2 if spec.dtype is DType.BOOL else 128, count).astype(spec.dtype.numpy)


def _points(random: np.random.Generator, kernel: Kernel) -> dict[Atom, Array]:
    """The first point of the outer loops, the last, and random ones that favour the borders."""
    count = min(max(_TERMS_FOR_ALL_POINTS // kernel.row_length, _MIN_POINTS), _MAX_POINTS, count_of(kernel.outer_loops))
    points = {}
    for loop in kernel.outer_loops:
        sides, values = random.integers(6, size=count), random.integers(loop.extent, size=count)
        values = np.where(sides == 0, 0, np.where(sides == 1, loop.high, values))
        values[:2] = 0, loop.high
        points[loop] = values[None]
    return points


def _elements(device: Device, address: int, spec: TensorSpec, offsets: Array) -> Array:
    found, page = np.empty(len(offsets), spec.dtype.numpy), _PAGE_BYTES // spec.dtype.itemsize
    for number in np.unique(offsets // page):
        wanted = offsets // page == number
        first, last = int(offsets[wanted].min()), int(offsets[wanted].max())
        part = _download(device, address + first * spec.dtype.itemsize, TensorSpec(spec.dtype, (last - first + 1,)))
        found[wanted] = part[offsets[wanted] - first]
    return found


def _download(device: Device, address: int, spec: TensorSpec) -> Array:
    array = np.empty(spec.shape, spec.dtype.numpy)
    device.download(array.ctypes.data, address, array.nbytes)
    device.synchronize()
    return array
