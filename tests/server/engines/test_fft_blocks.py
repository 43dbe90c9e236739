"""Overlap-save for cuFFT: cutting and joining the blocks, with PyTorch in place of the transforms between them."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Role
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cufft.signals import block_signals, block_sizes, in_blocks, window
from tests.support.inprocess import inputs_of, on_device, problem_of
from tests.support.lowered import EmulatedCuda
from tests.support.nonfinite import BLOCKS
from tests.support.oracle import Case, assert_close, wide

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


def by_blocks(device, problem, size, inputs):
    with ExitStack() as cleanup:
        inner, _, movers = block_signals(device, problem, size, device.launcher, cleanup)
        specs = {role: TensorSpec(inner.dtype.accumulator, (*inner.extents(role)[:2], *size)) for role in movers}
        addresses = {role: device.allocate(spec.nbytes) for role, spec in specs.items()}
        x, w, y = (dense_array(addresses[role], specs[role]) for role in (Role.X, Role.W, Role.Y))
        x[...] = w[...] = y[...] = np.nan
        for role, array in zip((Role.X, Role.W), inputs, strict=True):
            movers[role](on_device(SimpleNamespace(device=device), array), addresses[role])
        taps = w[(..., *map(slice, inner.span))]
        assert np.count_nonzero(w) == np.count_nonzero(taps)
        valid = Case(x.shape, taps.shape, groups=inner.groups).convolve(*(torch.from_numpy(wide(a)) for a in (x, taps)))
        y[(..., *window(inner, Role.Y))] = valid.numpy()
        movers[Role.Y](output := device.allocate(problem.output.nbytes), addresses[Role.Y])
        return dense_array(output, problem.output).copy()


@pytest.mark.parametrize("device", [CpuDevice, pytest.param(EmulatedCuda, marks=[needs_compiler, pytest.mark.slow])])
@pytest.mark.parametrize("op", ["forward", "dgrad"])
@pytest.mark.parametrize(("case", "size"), BLOCKS)
def test_blocks_give_pytorchs_result(case, size, op, device):
    operands = case.operands()
    actual = by_blocks(device(), problem_of(case, op), size, inputs_of(case, op, *operands, None))
    assert_close(actual, case.expected(op, *operands), case.dtype)


def test_complex_transposed_convolution_leaves_the_filter_unconjugated():
    case, size = next(each for each in BLOCKS if each[0].dtype == "complex64")
    problem, (x, w, dy) = replace(problem_of(case, "dgrad"), plain_transpose=True), case.operands()
    actual = by_blocks(CpuDevice(), problem, size, inputs_of(case, "dgrad", x, w, dy, None))
    assert_close(actual, case.expected("dgrad", x, w.conj(), dy), case.dtype)


@pytest.mark.parametrize(
    ("size", "taps"), [((1, 2**24 + 5), (1, 4095)), ((4096, 4096), (64, 64)), ((9000, 50), (99, 9))]
)
def test_blocks_are_short_and_overlap_little(size, taps):
    problem = problem_of(Case((1, 1, *size), (1, 1, *taps)), "forward")
    assert block_sizes(problem)
    for block in block_sizes(problem):
        assert np.prod(block) < np.prod(size) / 4
        assert in_blocks(problem, block).spec(Role.X).size < 2 * np.prod(size)
