"""Times candidates and checks their results, on one problem's test data between guard bands."""

import math
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np

from convserve.core.dtypes import Array, DType
from convserve.core.options import Precision
from convserve.core.problem import Convolution, Problem
from convserve.server.engines.base import EngineError, Note, Plan, TwoStagePlan
from convserve.server.engines.device import Device
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.signature import Signature
from convserve.server.tuning.reference import Reference, Sample, nan_test_point, tolerance

GUARD_BYTES = 16384
_SCAN_BYTES = 4 * 2**20
_MIN_RUNS_IN_A_GRAPH = 4
# A Winograd tile or a fold carries a NaN at most this many pixels beyond the results that depend on it.
_TILE_PIXELS = 32
# A tensor core truncates as it adds, so this error grows in proportion to the length of the sum.
_MAX_SPLIT_TF32_ERROR = 1e-5
# A NaN in every floating-point type.
NAN_BYTE = 0xFF
# As an int32, beyond any sum of int8 products.
_IMPOSSIBLE_INTEGER_BYTE = 0x80
_INFINITY_BITS = {
    DType.FLOAT16: 0x7C00,
    DType.BFLOAT16: 0x7F80,
    DType.FLOAT32: 0x7F80 << 16,
    DType.FLOAT64: 0x7FF0 << 48,
}


@dataclass(frozen=True)
class CheckResult:
    error: float | None
    failure: str | None = None


@dataclass(frozen=True)
class _Scan:
    sampled: Array
    # Numbers that are not finite, or were never written.
    invalid: int
    nans: int
    checksum: int


def repeat_pattern(device: Device, address: int, nbytes: int, pattern: Array) -> None:
    """Fills a buffer with the pattern, and the guard bands around it with NaNs."""
    for band in (address - GUARD_BYTES, address + nbytes):
        device.fill(band, NAN_BYTE, GUARD_BYTES)
    filled = pattern.nbytes
    device.upload(address, pattern.ctypes.data, filled)
    while filled < nbytes:
        device.copy_bytes(address + filled, address, min(filled, nbytes - filled))
        filled *= 2


@lru_cache(maxsize=256)
def _samples_of(problem: Problem) -> list[Sample]:
    """Empty until they are computed. A first choice and the later tuning need the same."""
    return []


class Harness:
    def __init__(self, device: Device, memory: MemoryPool, signature: Signature, uses_graphs: bool = False) -> None:
        self._uses_graphs = uses_graphs
        self._device = device
        self._memory = memory
        self._signature = signature
        self._problem = problem = signature.problem
        self._workspace = Block(0, 0)
        # How much of the latest timing may have been the device waiting for the host, as when a kernel is loaded.
        self.stalled_seconds = 0.0
        self._samples: list[Sample] = []
        self._poison = _IMPOSSIBLE_INTEGER_BYTE if problem.output.dtype.is_integer else NAN_BYTE
        with ExitStack() as cleanup:
            addresses = []
            for spec in (*problem.inputs, problem.output):
                block = memory.allocate(spec.nbytes + 2 * GUARD_BYTES)
                cleanup.callback(memory.free, block)
                addresses.append(block.address + GUARD_BYTES)
            *self._inputs, self._output = addresses
            self._reference = Reference(problem)
            self._reset(0)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._device.synchronize()
        self._memory.free(self._workspace)
        self._cleanup.close()

    def compute_reference(self) -> Iterator[None]:
        """Yields after each sample. It must be run to its end before `check`."""
        kept = _samples_of(self._problem)
        if not kept:
            for sample in self._reference.samples():
                self._samples.append(sample)
                yield
            kept[:] = self._samples
        self._samples = kept

    def time(self, plan: Plan, runs: int = 1, filter_once: bool = False) -> float:
        """Returns the seconds of one run. `filter_once` leaves out what a resident filter needs only once."""
        workspace = self._reserve(plan.workspace_bytes)
        run = partial(plan.run, self._inputs, self._output, workspace)
        if filter_once and isinstance(plan, TwoStagePlan) and plan.filter_bytes:
            scratch = workspace + plan.filter_bytes
            plan.transform_filter(self._inputs[1], workspace, scratch)
            run = partial(plan.run_transformed, self._inputs, self._output, scratch, workspace)

        def run_all() -> None:
            for _ in range(runs):
                run()

        if self._uses_graphs and runs >= _MIN_RUNS_IN_A_GRAPH:
            # Launched one by one, some kernels start a microsecond later than others, which they do not in a program.
            run()
            graph = None
            with suppress(EngineError):
                graph = self._device.capture_graph(run_all)
            if graph:
                with closing(graph):
                    graph.replay()
                    return self._seconds_of(graph.replay) / runs
        return self._seconds_of(run_all) / runs

    def check(self, plan: Plan, notes: Collection[str]) -> CheckResult:
        result = self._check(plan, notes)
        if result.failure or Note.SEPARABLE not in notes:
            return result
        # Such a filter takes another path through the kernel.
        usual = self._reference, self._samples
        self._reference = Reference(self._problem, separable=True)
        self._samples = list(self._reference.samples())
        try:
            failure = self._check(plan, notes).failure
        finally:
            self._reference, self._samples = usual
            self._reset(0)
        return replace(result, failure=failure and f"on a separable filter, {failure}")

    def _seconds_of(self, work: Callable[[], None]) -> float:
        with self._device.paused_stream():
            start, began = self._device.record_event(), time.perf_counter()
            work()
            end = self._device.record_event()
            self.stalled_seconds = 0.0 if self._device.shares_host_memory else time.perf_counter() - began
        return self._device.seconds_between(start, end)

    def _check(self, plan: Plan, notes: Collection[str]) -> CheckResult:
        scan = self._run_and_scan(plan)
        if failure := self._memory_errors(plan, scan):
            return CheckResult(None, failure)
        expected = np.array([sample.value for sample in self._samples])
        # A filter that meets only padding has no scale, and must give exact zeros.
        scale = math.hypot(*(sample.scale for sample in self._samples)) or 1e-100
        error = float(np.linalg.norm(scan.sampled - expected)) / scale
        allowed = tolerance(self._problem, self._signature.precision)
        if Note.SPLIT_TF32 in notes:
            allowed = min(allowed, _MAX_SPLIT_TF32_ERROR)
        if error > allowed:
            return CheckResult(error, f"its error is {error:.1e}, and {allowed:.1e} is allowed")
        if self._signature.deterministic and self._run_and_scan(plan).checksum != scan.checksum:
            return CheckResult(error, "gives other bits on a second run")
        return CheckResult(error, self._nan_errors(plan, notes))

    def memory_errors_on_resident_tensors(self, plan: Plan) -> str | None:
        """Checks the plan again as it runs on resident tensors, and returns its fault or None.

        There a kernel gets the tensors themselves and a filter that is reused, where `check` gave it staged copies.
        The plan may be for another layout of the problem, so its values are not compared again.
        """
        workspace = self._reset(plan.workspace_bytes)
        if isinstance(plan, TwoStagePlan) and plan.filter_bytes:
            scratch, before = workspace + plan.filter_bytes, np.empty(min(plan.filter_bytes, _SCAN_BYTES), np.uint8)
            plan.transform_filter(self._inputs[1], workspace, scratch)
            self._download(workspace, before)
            plan.run_transformed(self._inputs, self._output, scratch, workspace)
            if not np.array_equal(self._download(workspace, np.empty_like(before)), before):
                return "changes its filter"
        else:
            plan.run(self._inputs, self._output, workspace)
        return self._memory_errors(plan, self._scan())

    def _memory_errors(self, plan: Plan, scan: _Scan) -> str | None:
        if not self._guard_bands_intact(plan.workspace_bytes):
            return "writes outside its buffers"
        if not self._inputs_intact():
            return "changes its inputs"
        return f"leaves {scan.invalid} numbers unwritten or not finite" if scan.invalid else None

    def _nan_errors(self, plan: Plan, notes: Collection[str]) -> str | None:
        problem = self._problem
        if not isinstance(problem, Convolution) or problem.dtype.is_integer:
            return None
        position, index, dependents = nan_test_point(problem)
        scan = self._run_and_scan(plan, nan_at=self._inputs[position] + index * problem.dtype.itemsize)
        parts = 2 if problem.dtype.is_complex else 1
        if scan.nans < dependents * parts:
            return "turns a NaN into a number or an infinity"
        if Note.WINOGRAD in notes or Note.ZERO_TAPS in notes:
            *_, dependents = nan_test_point(problem, _TILE_PIXELS)
        if self._signature.precision is not Precision.FAST and scan.invalid > dependents * parts:
            return "spreads a NaN to results that do not depend on it"
        return None

    def _run_and_scan(self, plan: Plan, nan_at: int | None = None) -> _Scan:
        workspace = self._reset(plan.workspace_bytes)
        if nan_at is not None:
            self._device.fill(nan_at, NAN_BYTE, self._problem.dtype.itemsize)
        plan.run(self._inputs, self._output, workspace)
        return self._scan()

    def _reset(self, workspace_bytes: int) -> int:
        """Restores the inputs, which an earlier candidate may have harmed, and poisons everything else."""
        device = self._device
        for address, spec, pattern in zip(self._inputs, self._problem.inputs, self._reference.patterns, strict=True):
            repeat_pattern(device, address, spec.nbytes, pattern)
        workspace = self._reserve(workspace_bytes)
        for address, nbytes in ((self._output, self._problem.output.nbytes), (workspace, workspace_bytes)):
            device.fill(address - GUARD_BYTES, self._poison, nbytes + 2 * GUARD_BYTES)
        return workspace

    def _reserve(self, workspace_bytes: int) -> int:
        if workspace_bytes + 2 * GUARD_BYTES > self._workspace.nbytes:
            outgrown, self._workspace = self._workspace, Block(0, 0)
            self._memory.free(outgrown)
            self._workspace = self._memory.allocate(workspace_bytes + 2 * GUARD_BYTES)
        return self._workspace.address + GUARD_BYTES

    def _guard_bands_intact(self, workspace_bytes: int) -> bool:
        written = (
            (self._output, self._problem.output.nbytes),
            (self._reserve(workspace_bytes), workspace_bytes),
        )
        bands = (band for address, nbytes in written for band in (address - GUARD_BYTES, address + nbytes))
        received = np.empty(GUARD_BYTES, np.uint8)
        return all((self._download(band, received) == self._poison).all() for band in bands)

    def _inputs_intact(self) -> bool:
        """Compares the first period of each input's pattern."""
        given = zip(self._inputs, self._reference.patterns, strict=True)
        return all(self._download(at, np.empty_like(pattern)).tobytes() == pattern.tobytes() for at, pattern in given)

    def _scan(self) -> _Scan:
        spec = self._problem.output
        indexes = np.array([sample.index for sample in self._samples])
        sampled = np.empty(len(indexes), np.complex128 if spec.dtype.is_complex else np.float64)
        buffer = np.empty(min(_SCAN_BYTES // spec.dtype.itemsize, spec.size), spec.dtype.numpy)
        invalid = nans = checksum = 0
        for start in range(0, spec.size, len(buffer)):
            part = self._download(self._output + start * buffer.itemsize, buffer[: spec.size - start])
            within = (indexes >= start) & (indexes < start + len(part))
            with np.errstate(invalid="ignore"):
                sampled[within] = part[indexes[within] - start]
            bits = part.view(f"u{spec.dtype.real.itemsize}")
            if self._signature.deterministic:
                checksum = zlib.crc32(bits.data, checksum)
            if spec.dtype.is_integer:
                invalid += int(np.count_nonzero(bits == _IMPOSSIBLE_INTEGER_BYTE * 0x01010101))
            else:
                # Without the sign, the bits of an infinity are above every number's, and a NaN's above those.
                bits &= 2 ** (8 * bits.itemsize - 1) - 1
                if bits.max() >= (infinity := _INFINITY_BITS[spec.dtype.real]):
                    invalid += int(np.count_nonzero(bits >= infinity))
                    nans += int(np.count_nonzero(bits > infinity))
        return _Scan(sampled, invalid, nans, checksum)

    def _download(self, address: int, into: Array) -> Array:
        self._device.download(into.ctypes.data, address, into.nbytes)
        self._device.synchronize()
        return into
