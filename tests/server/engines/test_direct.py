"""Our own convolution kernels, compiled for the CPU and by NVRTC. `tests/gpu/test_direct.py` runs them on a GPU."""

import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from convserve.core.options import Precision
from convserve.server.engines.base import Note
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cuda.estimates import Estimator
from convserve.server.engines.direct import dot_products
from convserve.server.engines.direct.template import Gpu
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature
from convserve.server.tuning.harness import Harness
from tests.support.direct import (
    H200,
    ON_TENSOR_CORES,
    SMALL_GPU,
    TEMPLATES,
    assert_nans_as_noted,
    dot_products_case,
    every_recipe,
    notes_of,
    separable_case,
    template_case,
    with_epilogue,
)
from tests.support.inprocess import inputs_of, on_device, problem_of, run_on_device
from tests.support.lowered import EmulatedCuda, EmulatedModule
from tests.support.nonfinite import poisoned
from tests.support.oracle import Case, assert_close, relative_error

provider = pytest.importorskip("convserve.server.engines.direct.provider")
kernels = pytest.importorskip("convserve.server.engines.cuda.kernels")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


def seeds(quick, count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]


def recipe_of(name, problem, seed):
    recipes = every_recipe(name, problem, SMALL_GPU)
    return recipes[seed * 101 % len(recipes)]


def built(name, problem, seed, edit=str):
    """A device, and the plan of one of the template's tilings."""
    device = EmulatedCuda()
    vars(device).update(SMALL_GPU._asdict(), load_module=lambda source: EmulatedModule(edit(source)))
    return device, provider.DirectProvider(device).build(problem, recipe_of(name, problem, seed))


def with_wrong_passes(source):
    assert "factors.of_row[row] = factor;" in source
    return source.replace("factors.of_row[row] = factor;", "factors.of_row[row] = 2 * factor;")


def emulated(name, problem, inputs, seed, edit=str):
    device, plan = built(name, problem, seed, edit)
    return run_on_device(SimpleNamespace(device=device), plan, problem, inputs)


def listed(case, op):
    device = SimpleNamespace(**H200._asdict(), estimator=Estimator(132, 2))
    return provider.DirectProvider(device).candidates(problem_of(case, op), 2**30)


@needs_compiler
@pytest.mark.parametrize("seed", seeds(1, 24))
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_equals_pytorch(name, seed):
    problem, inputs, expected = with_epilogue(*template_case(name, seed), seed)
    assert_close(emulated(name, problem, inputs, seed), expected, problem.dtype)


@needs_compiler
@pytest.mark.parametrize("seed", seeds(0, 6))
@pytest.mark.parametrize("name", TEMPLATES)
def test_nan_reaches_exactly_the_results_that_depend_on_it(name, seed):
    case, op = template_case(name, 100 + seed)
    operands, expected = poisoned(case, op, [op == "wgrad"])
    inputs = inputs_of(case, op, *operands, case.bias_for(op))
    notes = notes_of(problem := problem_of(case, op), recipe_of(name, problem, seed))
    assert_nans_as_noted(emulated(name, problem, inputs, seed), expected, case.dtype, notes)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("channels", [3, 24])
def test_infinity_keeps_its_sign_on_tensor_cores(channels, dtype):
    case = Case((1, channels, 9, 11), (16, channels, 3, 3), dtype, layout="channels_last")
    x, w, dy = case.operands()
    x[0, -1, 4, 4], w[:8] = np.inf, np.sign(w[:8])
    actual = emulated("mma", problem_of(case, "forward"), inputs_of(case, "forward", x, w, dy, None), 0)
    np.testing.assert_allclose(actual, case.expected("forward", x, w, dy), atol=0.05)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("name", "op"), [("mma", "forward"), ("mma", "dgrad"), ("mma_wgrad", "wgrad")])
def test_float32_on_tensor_cores_errs_far_less_than_tf32(name, op):
    case = Case((2, 24, 9, 11), (16, 24, 3, 3), layout="channels_last")
    actual = emulated(name, problem_of(case, op), inputs_of(case, op, *case.operands(), None), 0)
    assert relative_error(actual, case.expected(op, *case.operands())) < 2e-6
    assert Note.SPLIT_TF32 in notes_of(problem_of(case, op), recipe_of(name, problem_of(case, op), 0))


@needs_compiler
@pytest.mark.slow
def test_wgrad_keeps_a_nan_from_the_taps_that_meet_it_only_past_the_last_result():
    case = Case((1, 1, 7, 7), (1, 1, 3, 3))
    x, _, dy = case.operands()
    x[0, 0, -1, -1] = np.nan
    for seed in range(3):
        actual = emulated("wgrad", problem_of(case, "wgrad"), [dy, x], seed)
        assert np.isnan(actual).ravel().tolist() == [False] * 8 + [True]


@needs_compiler
@pytest.mark.parametrize("seed", seeds(0, 10))
def test_only_a_separable_filter_runs_in_passes(seed):
    case, op, (x, w, dy) = separable_case(seed)

    def error(edit):
        actual = emulated("tiled", problem_of(case, op), inputs_of(case, op, x, w, dy, None), seed, edit)
        return relative_error(actual, case.expected(op, x, w, dy))

    tolerance = 2e-6 if case.dtype == "float32" else 1e-14
    assert error(str) < tolerance
    assert error(with_wrong_passes) == pytest.approx(1)
    w[..., 1, 1] *= 1 + 10 * tolerance
    assert error(with_wrong_passes) < tolerance


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("weight", [0, np.nan, np.inf])
def test_filter_with_no_factors_is_used_as_it_is(weight):
    case, op, (x, w, dy) = separable_case(0)
    w[..., 2:5, 3:6] = 0 if weight == 0 else w[..., 2:5, 3:6]
    w[..., 0, 0], x = weight, np.abs(x)
    actual = emulated("tiled", problem_of(case, op), [x, w], 0, with_wrong_passes)
    np.testing.assert_allclose(actual[..., 3:, 3:], case.expected(op, x, w, dy)[..., 3:, 3:], atol=1e-4)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("edit", [str, with_wrong_passes])
def test_tuner_checks_the_passes_too(edit, dtype):
    case = Case((1, 2, 20, 30), (2, 1, 7, 8), dtype, groups=2, bias=True, relu=True)
    device, plan = built("tiled", problem := problem_of(case, "forward"), 0, edit)
    signature = Signature(problem, Precision.DIRECT, False, 2**30, "test", timed=True)
    with Harness(device, MemoryPool(device, DeviceMetrics()), signature) as harness:
        list(harness.compute_reference())
        failure = harness.check(plan, listed(case, "forward")[0].notes).failure
        assert failure is None if edit is str else failure.startswith("on a separable filter, its error is")
        assert harness.check(plan, ()).failure is None


@pytest.mark.parametrize("device", [CpuDevice, pytest.param(EmulatedCuda, marks=[needs_compiler, pytest.mark.slow])])
@pytest.mark.parametrize("seed", range(4))
def test_dot_products_equal_pytorch(device, seed):
    problem, inputs, expected = with_epilogue(dot_products_case(seed), "forward", seed)
    assert dot_products.is_suited(problem)
    engine, actual = SimpleNamespace(device=device()), np.full(expected.shape, np.nan, inputs[0].dtype)
    addresses = [on_device(engine, each) for each in (*inputs, actual)]
    with closing(engine.device.launcher(dot_products.kernel(problem))) as launcher:
        launcher.run(addresses)
    engine.device.download(actual.ctypes.data, addresses[-1], actual.nbytes)
    assert_close(actual, expected, problem.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_compiles(name, architecture):
    gpu, compiled = Gpu(100, architecture, 64 * 2**10), 0
    for seed in range(architecture, architecture + 21, 5 if architecture > 75 or name not in ON_TENSOR_CORES else 3):
        problem, _, _ = with_epilogue(*template_case(name, seed), seed)
        for recipe in every_recipe(name, problem, gpu)[-1:]:
            instance = provider.TEMPLATES[name].instance(problem, tuple(recipe["tiling"]), gpu)
            assert all(launch.dynamic_shared_bytes <= gpu.shared_bytes for launch in instance.launches)
            compiled += kernels.compile_source(instance.source, architecture).startswith(b"\x7fELF")
    assert compiled >= 3


@pytest.mark.parametrize(
    ("case", "op", "templates"),
    [
        (Case((32, 96, 56, 56), (96, 1, 7, 7), groups=96, layout="channels_last"), "dgrad", {"grouped"}),
        (Case((32, 96, 56, 56), (96, 1, 31, 31), groups=96, layout="channels_last"), "forward", {"grouped"}),
        (Case((32, 96, 56, 56), (96, 1, 7, 7), groups=96), "forward", {"tiled"}),
        (Case((1, 1, 2**14, 2**15), (1, 1, 15, 15)), "dgrad", {"tiled"}),
        (Case((8, 3, 224, 224), (64, 3, 7, 7), stride=2), "wgrad", {"wgrad"}),
        (Case((1, 1, 900, 900), (1, 1, 255, 255)), "forward", set()),
        (Case((1, 1, 9000, 9), (1, 1, 3, 3), dilation=(4000, 1)), "forward", set()),
        (Case((32, 3, 224, 224), (64, 3, 7, 7), "float16", 2, layout="channels_last"), "dgrad", {"mma"}),
        (Case((32, 64, 56, 56), (64, 64, 3, 3), "bfloat16", layout="channels_last"), "wgrad", {"mma_wgrad"}),
        (Case((32, 64, 56, 56), (64, 64, 3, 3), "float64", layout="channels_last"), "forward", set()),
        (Case((32, 256, 28, 28), (256, 256, 3, 3), layout="channels_last"), "forward", {"mma"}),
        (Case((32, 1024, 7, 7), (256, 1024, 3, 3), layout="channels_last"), "forward", set()),
        (Case((32, 256, 28, 28), (256, 256, 3, 3), "float16", layout="channels_last"), "forward", set()),
    ],
)
def test_templates_are_listed_only_where_they_may_win(case, op, templates):
    candidates = listed(case, op)
    assert {each.recipe["template"] for each in candidates} == templates
    assert len(candidates) <= 4


@pytest.mark.slow
def test_tiling_still_compiles_for_a_shorter_piece_of_the_problem():
    whole, last = (problem_of(Case((1, 1, rows, 50000), (1, 1, 15, 15), stride=2), "forward") for rows in (19, 17))
    for recipe in every_recipe("tiled", whole, H200):
        source = provider.TEMPLATES["tiled"].instance(last, tuple(recipe["tiling"]), H200).source
        assert kernels.compile_source(source, 75).startswith(b"\x7fELF")


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ON_TENSOR_CORES)
def test_tiling_for_tensor_cores_solves_a_smaller_piece_of_the_problem(name, seed, monkeypatch):
    whole, op = template_case(name, 40 + seed)
    recipe = recipe_of(name, problem_of(whole, op), seed)
    least = [d * (taps - 1) + 1 for taps, d in zip(whole.w[2:], whole.dilation, strict=True)]
    problem, inputs, expected = with_epilogue(replace(whole, x=(1, whole.x[1], *least)), op, seed)
    monkeypatch.setitem(globals(), "recipe_of", lambda *_: recipe)
    assert_close(emulated(name, problem, inputs, seed), expected, problem.dtype)


def test_large_stride_in_dgrad_is_not_written_out_for_the_compiler():
    upsampling = Case((8, 21, 512, 512), (21, 1, 16, 16), "float16", 8, 4, groups=21, layout="channels_last")
    assert listed(upsampling, "dgrad")
    assert not listed(Case((8, 8, 16000), (8, 1, 127), stride=32, groups=8, layout="channels_last"), "dgrad")


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_with_the_64_bit_offsets_of_a_huge_tensor(name, monkeypatch):
    monkeypatch.setattr("convserve.server.engines.direct.template._MAX_NARROW_SIZE", 0)

    def compiled_too(source):
        assert "typedef long long INDEX" in source
        assert kernels.compile_source(source, 90).startswith(b"\x7fELF")
        return source

    problem, inputs, expected = with_epilogue(*template_case(name, 3), 3)
    assert_close(emulated(name, problem, inputs, 3, compiled_too), expected, problem.dtype)
