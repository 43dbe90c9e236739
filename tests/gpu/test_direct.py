"""Our own convolution kernels and the split into TF32 products, on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.client import InvalidArgumentError
from convserve.core.dtypes import DType
from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import Gpu
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View
from tests.support.direct import (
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
from tests.support.nonfinite import assert_confined, poisoned
from tests.support.oracle import OPS, Case, assert_close, relative_error

pytestmark = pytest.mark.gpu

DENSE = [
    Case((4, 64, 29, 31), (96, 64, 3, 3), padding=1, bias=True, relu=True),
    Case((5, 102, 27, 25), (210, 51, 3, 2), "float32", (1, 2), ((1, 2), (0, 1)), groups=2, layout="channels_last"),
    Case((2, 40, 9, 14, 13), (48, 40, 3, 3, 3), "complex64", padding=1, flip=True),
]


def some_recipes(gpu, name, problem, step):
    """The templates for tensor cores have hundreds of tilings, of which this takes about a dozen."""
    listed = every_recipe(name, problem, Gpu(*(getattr(gpu.device, field) for field in Gpu._fields)))
    assert listed
    return [{"library": "direct", **each} for each in listed[:: -max(step, len(listed) // 13)]]


def results(gpu, name, problem, inputs, step):
    chosen = some_recipes(gpu, name, problem, step)
    for compiled in [gpu.precompile(problem, recipe) for recipe in chosen]:
        compiled.result()
    return [run_on_device(gpu, gpu.build(problem, recipe), problem, inputs) for recipe in chosen]


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_equals_pytorch(gpu, name, seed):
    problem, inputs, expected = with_epilogue(*template_case(name, seed), seed)
    for actual in results(gpu, name, problem, inputs, 3 + seed % 3):
        assert_close(actual, expected, problem.dtype)


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.parametrize("name", TEMPLATES)
def test_nan_reaches_exactly_the_results_that_depend_on_it(gpu, name, seed):
    case, op = template_case(name, seed)
    operands, expected = poisoned(case, op, [op == "wgrad"])
    problem, inputs = problem_of(case, op), inputs_of(case, op, *operands, case.bias_for(op))
    for recipe, actual in zip(some_recipes(gpu, name, problem, 9), results(gpu, name, problem, inputs, 9), strict=True):
        assert_nans_as_noted(actual, expected, case.dtype, notes_of(problem, recipe))


@pytest.mark.parametrize("channels", [3, 32])
def test_long_float32_wgrad_on_tensor_cores_does_not_drift(gpu, channels):
    case = Case((16, channels, 150, 150), (32, channels, 3, 3), layout="channels_last")
    operands = [np.abs(each) for each in case.operands()]
    for actual in results(gpu, "mma_wgrad", problem_of(case, "wgrad"), inputs_of(case, "wgrad", *operands, None), 50):
        assert relative_error(actual, case.expected("wgrad", *operands)) < 4e-6


@pytest.mark.parametrize("seed", range(10))
def test_separable_filter_equals_pytorch(gpu, seed):
    case, op, operands = separable_case(seed)
    for actual in results(gpu, "tiled", problem_of(case, op), inputs_of(case, op, *operands, None), 3):
        assert_close(actual, case.expected(op, *operands), case.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_dot_products_equal_pytorch(gpu, seed):
    problem, inputs, expected = with_epilogue(dot_products_case(seed), "forward", seed)
    (recipe,) = (each.recipe for each in gpu.candidates(problem, 0) if each.name == "direct dot products")
    assert_close(run_on_device(gpu, gpu.build(problem, recipe), problem, inputs), expected, problem.dtype)


@pytest.mark.parametrize("seed", range(200, 206))
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_pinned_through_the_server(gpu, client, name, seed):
    case, op = template_case(name, seed)
    listed = next(recipes.candidate_tiers(gpu, problem_of(case, op), 2**30))
    own, reports = next(each for each in listed if f"direct {name} " in each.name), []
    precision = "full" if own.notes & {Note.ZERO_TAPS, Note.SPLIT_TF32} else "direct"
    case.check(client, op, algo=recipes.algorithm_id(own.recipe), precision=precision, on_stats=reports.append)
    assert reports[0].algorithm == own.name


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("length", [64, 67])
def test_split_copy_keeps_22_bits_in_two_tf32_numbers(gpu, order, length):
    stored = np.random.default_rng(0).standard_normal((3, 72, length), "f4")
    stored.flat[:4] = np.inf, -np.inf, np.nan, np.finfo("f4").max
    source = stored.transpose(order)
    parts = np.full((3, *source.shape), np.nan, "f4")
    views = (View(DType.FLOAT32, each.shape, each.strides) for each in (parts[0], source))
    target, given = on_device(gpu, parts), on_device(gpu, stored)
    gpu.device.copier(Copy(*views, tf32_offsets=(stored.nbytes, 2 * stored.nbytes)))(target, given, 0)
    gpu.device.download(parts.ctypes.data, target, parts.nbytes)
    gpu.device.synchronize()
    leading, finite, trailing = parts
    assert not (parts.view("u4") & 0x1FFF).any()
    np.testing.assert_allclose(leading.astype("f8") + trailing, source, 2**-21)
    np.testing.assert_array_equal(finite, np.where(np.isfinite(source), leading, 0))


def split_candidate(gpu, case, op):
    listed = next(recipes.candidate_tiers(gpu, problem_of(case, op), 2**30))
    return next(each for each in listed if each.notes == {Note.SPLIT_TF32, Note.TENSOR_CORE} and not each.compiles)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("case", DENSE)
def test_three_tf32_products_are_close_to_float32_and_confine_nans(gpu, case, op, monkeypatch):
    monkeypatch.setattr("convserve.server.engines.rewrites.split_tf32._MIN_OPERATIONS_PER_BYTE", 0)
    monkeypatch.setattr("convserve.server.engines.rewrites.split_tf32._MIN_OPERATIONS", 0)

    def run(case, operands):
        problem, inputs = problem_of(case, op), inputs_of(case, op, *operands, case.bias_for(op))
        return run_on_device(gpu, recipes.build(gpu, problem, split_candidate(gpu, case, op).recipe), problem, inputs)

    # One TF32 product errs by 3e-4.
    assert relative_error(run(case, case.operands()), case.expected(op, *case.operands(), case.bias_for(op))) < 4e-5
    operands, expected = poisoned(case := replace(case, relu=False), op, [op == "wgrad"])
    assert_confined(run(case, operands), expected, case.dtype)


def test_three_tf32_products_are_refused_for_direct_precision(gpu, client):
    case = replace(DENSE[0], bias=False, relu=False)
    algo = recipes.algorithm_id(split_candidate(gpu, case, "forward").recipe)
    case.check(client, "forward", algo=algo)
    with pytest.raises(InvalidArgumentError, match="precision direct forbids split-tf32"):
        case.check(client, "forward", algo=algo, precision="direct")
