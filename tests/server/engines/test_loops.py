"""Loop kernels: their indexes, their CUDA source on the CPU and under NVRTC, and their check."""

import operator
import re
import shutil

import numpy as np
import pytest

from convserve.client.onnx import read_graph
from convserve.core.expressions import FUNCTIONS
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cuda.loop_schedule import schedule_of
from convserve.server.engines.cuda.loop_source import source_of
from convserve.server.engines.cuda.sources import prelude
from convserve.server.engines.loops.indexes import Index, flattened, unflattened, variable
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.tuning.kernel_check import find_fault
from tests.support.lowered import EmulatedCuda, EmulatedLauncher, lowered_for, run_lowered
from tests.support.operator_cases import CASES, assert_right, case
from tests.support.random_onnx import RandomGraph, assert_like, run_onnxruntime

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
QUICK = ("pixels", "pad_channels", "bilinear", "layer_norm", "instance_norm_short")


def fault_of(kernel, device):
    return find_fault(device, MemoryPool(device, DeviceMetrics()), kernel)


def test_simplified_index_has_the_value_of_the_plain_arithmetic():
    rng = np.random.default_rng(0)
    for _ in range(150):
        atoms = [variable(name, int(rng.integers(2, 7))) for name in "abc"]
        grids = np.indices([each.extent for each in atoms])
        pairs = list(zip(map(Index.of, atoms), grids, strict=True))
        for _ in range(8):
            (a, a_values), (b, b_values) = pairs[-1], pairs[rng.integers(len(pairs))]
            factor, shift, divisor = map(int, rng.choice([-4, -1, 1, 2, 3, 4, 6, 8, 12], 3))
            step = (operator.floordiv, operator.mod)[rng.integers(2)]
            pairs.append(tuple(step(x * factor + y + shift, abs(divisor)) for x, y in ((a, b), (a_values, b_values))))
        for index, values in pairs[-2:]:
            assert index.low <= values.min() <= values.max() <= index.high
            for point in list(np.ndindex(values.shape))[::7]:
                given = {atom: Index(constant=at) for atom, at in zip(atoms, point, strict=True)}
                assert index.substituted(given) == Index(constant=int(values[point]))


def test_reshape_of_a_dense_tensor_leaves_no_division():
    position = flattened([Index.of(variable("a", 10)), Index.of(variable("b", 21))], (10, 21))
    assert flattened(unflattened(position, (7, 2, 5, 3)), (7, 2, 5, 3)) == position


def test_every_function_has_a_twin_in_cuda():
    assert set(re.findall(r"(?:op_|\nFROM_LIBRARY\()(\w+)", prelude())) == set(FUNCTIONS)


@needs_compiler
@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in CASES])
def test_cuda_source_gives_pytorchs_result_and_passes_the_check(name):
    graph, x, expected = case(name, "float16")
    assert_right(*run_lowered(graph, [x], device=EmulatedCuda()), expected, "float16")
    assert not any(fault_of(kernel, EmulatedCuda()) for kernel in lowered_for(graph, [x]).kernels)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_cuda_source_of_a_random_graph_agrees_with_onnx_runtime(seed):
    made = RandomGraph(seed)
    results = run_lowered(read_graph(made.model, None), [made.x], device=EmulatedCuda())
    assert_like(results, run_onnxruntime(made.model, made.x))


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_cuda_source_compiles(architecture):
    kernels = pytest.importorskip("convserve.server.engines.cuda.kernels")
    for name, dtype in (("integers", "float32"), ("group_norm_short", "bfloat16"), ("roots", "float64")):
        graph, x, _ = case(name, dtype)
        kernel = lowered_for(graph, [x]).kernels[-1]
        assert kernels.compile_source(source_of(schedule_of(kernel)), architecture).startswith(b"\x7fELF")


def test_kernel_past_two_billion_elements_has_wide_indexes():
    graph, x, _ = case("silu", "float16")
    (kernel,) = lowered_for(graph, [np.broadcast_to(x[:1, :, :1, :1], (2, 16, 2**13, 2**13))]).kernels
    assert source_of(schedule_of(kernel)).startswith("typedef long long INDEX")


@needs_compiler
@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("silu", "op_sigmoid(widen", "op_tanh(widen", "wrong numbers"),
        ("silu", "(wanted >= 240)", "(wanted >= 239)", "wrong numbers"),
        ("silu", "(wanted >= 240)", "(wanted >= 241)", "writes outside"),
        ("layer_norm", "other < END", "2 * other < END", "wrong numbers"),
    ],
)
def test_check_finds_a_wrong_kernel(name, old, new, fault):
    def edit(source):
        assert old in source
        return source.replace(old, new)

    (graph, x, _), device = case(name, "float16"), CpuDevice()
    device.launcher = lambda kernel: EmulatedLauncher(kernel, edit)
    assert fault in fault_of(lowered_for(graph, [x]).kernels[-1], device)
