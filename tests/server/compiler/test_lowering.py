"""How a graph becomes steps and buffers, and every way in which the tuner may then take a fused step."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.options import Precision
from convserve.core.problem import RELU, ActivationFunction, Convolution, StorageOrder
from convserve.server.compiler.lowering import lower
from convserve.server.compiler.memory_plan import plan_memory
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.rewrites import recipes
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature
from convserve.server.tuning.harness import Harness
from tests.support.graphs import ACTIVATIONS, Twin, block, fused_case, random_network
from tests.support.inprocess import GPU_TRAITS, CpuEngine, outcome_of, run_plan
from tests.support.oracle import assert_close


def lowered(twin, shape, storage=StorageOrder.CHANNELS_FIRST):
    return outcome_of(lower(twin.graph._finished()[0], (TensorSpec(DType(twin.dtype), shape),), storage))


def test_only_the_input_is_transposed_and_the_rest_is_fused():
    works = [
        instruction.work for instruction in lowered(block(), (2, 3, 8, 8), StorageOrder.CHANNELS_LAST).instructions
    ]
    assert [type(work).__name__ for work in works] == ["Kernel", "Convolution", "Convolution", "Kernel", "Convolution"]
    epilogues = [(work.bias, work.residual, work.activation) for work in works if isinstance(work, Convolution)]
    assert epilogues == [(True, False, RELU), (True, True, RELU), (True, False, None)]


def test_clip_that_would_blind_the_check_is_a_step_of_its_own():
    twin = Twin()
    twin.output(twin.op("clip", twin.layer("conv", twin.input(3), (4, 3, 1, 1)), 100, 101))
    assert [type(instruction.work) for instruction in lowered(twin, (1, 3, 4, 4)).instructions] == [Convolution, Kernel]


def test_long_chain_takes_two_buffers():
    twin = Twin()
    x = twin.input(8)
    for _ in range(30):
        x = twin.layer("conv", x, (8, 8, 1, 1))
    assert plan_memory(lowered(twin.output(x), (1, 8, 8, 8)))[1] == 2 * 8 * 8 * 8 * 4


@pytest.mark.parametrize("storage", [StorageOrder.CHANNELS_FIRST, StorageOrder.CHANNELS_LAST])
def test_no_buffer_is_overwritten_before_its_last_use(storage):
    for seed in range(60):
        twin, rank = random_network(seed, "float32")
        program = lowered(twin, (2, 3, 6, 5, 4)[: 2 + rank], storage)
        offsets, nbytes = plan_memory(program)
        holders = np.full(nbytes, -1)

        def bytes_of(buffer, holders=holders, offsets=offsets, sizes=program.sizes):
            assert offsets[buffer] % 256 == 0
            assert offsets[buffer] + sizes[buffer] <= len(holders)
            return holders[offsets[buffer] : offsets[buffer] + sizes[buffer]]

        bytes_of(*program.inputs)[:] = program.inputs[0]
        for work, buffers in program.instructions:
            for at in work.targets if isinstance(work, Kernel) else [-1]:
                bytes_of(buffers[at])[:] = buffers[at]
            assert all((bytes_of(each) == each).all() for each in buffers if each >= program.weight_count)
        assert all((bytes_of(each) == each).all() for each, _ in program.outputs)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("limits", [{}, {"max_batch": 1}])
@pytest.mark.slow
def test_every_route_of_a_fused_step(activation, limits):
    engine = CpuEngine()
    engine.traits = replace(GPU_TRAITS, **limits)
    for residual, last, dtype in itertools.product((False, True), (False, True), ("float16", "float32")):
        problem, inputs, expected = fused_case(activation, residual, last, dtype, channels=3)
        tiers = recipes.candidate_tiers(engine, problem, 2**30)
        candidates = [each for tier in tiers for each in tier if "im2col" in each.name]
        assert len(candidates) > 2
        for candidate in candidates:
            assert_close(run_plan(recipes.build(engine, problem, candidate.recipe), problem, inputs), expected, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("activation", "mistake"),
    [
        (RELU, {"flip": True}),
        (ActivationFunction(low=0, high=6), {"activation": RELU}),
        (ActivationFunction(low=0, high=200), {"activation": RELU}),
        (ActivationFunction(low=0, high=0.1), {"flip": True}),
        (ActivationFunction(0.1), {"activation": RELU}),
        (ActivationFunction(sigmoid=True), {"flip": True}),
    ],
)
def test_check_tells_a_kernel_that_fuses_wrongly(activation, mistake, dtype):
    engine, (problem, _, _) = CpuEngine(), fused_case(activation, True, False, dtype)
    signature = Signature(problem, Precision.FULL, False, 2**30, "", timed=False)
    with Harness(engine.device, MemoryPool(engine.device, DeviceMetrics()), signature) as bench:
        list(bench.compute_reference())
        failures = []
        for solved in (problem, replace(problem, **mistake)):
            recipe = next(recipes.candidate_tiers(engine, solved, 2**30))[0].recipe
            failures.append(bench.check(recipes.build(engine, solved, recipe), notes=()).failure)
    assert failures[0] is None
    assert "its error is" in failures[1]
