"""The engine with no tuner, which would hide a wrong candidate behind a right one."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import scipy.special

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.problem import RELU, Softmax
from convserve.server.engines.base import EngineError, Note
from convserve.server.engines.miopen import library, solvers
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View
from tests.support.inprocess import inputs_of, problem_of
from tests.support.oracle import OPS, Case, assert_close, random_array, wide

LAYOUTS = ("channels_first", "channels_last")
PLAIN = Case((2, 4, 8, 8), (4, 4, 3, 3))


def on_device(engine, arrays, work):
    """Calls `work` with the arrays' addresses, and returns the last array as it is left."""
    with ExitStack() as held:
        addresses = [engine.device.allocate(max(array.nbytes, 1)) for array in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            held.callback(engine.device.free, address)
            engine.device.upload(address, array.ctypes.data, array.nbytes)
        work(*addresses)
        result = np.empty_like(arrays[-1])
        engine.device.download(result.ctypes.data, addresses[-1], result.nbytes)
        engine.device.synchronize()
    return result


def solve(engine, problem, recipe, inputs):
    with closing(engine.build(problem, recipe)) as plan:
        workspace, output = (np.full(nbytes, 0xFF, "u1") for nbytes in (plan.workspace_bytes, problem.output.nbytes))
        result = on_device(engine, [workspace, *inputs, output], lambda *at: plan.run(at[1:-1], at[-1], at[0]))
    return result.view(problem.output.dtype.numpy).reshape(problem.output.shape)


def assert_every_candidate_is_right(finder, builder, case, op):
    problem, operands = problem_of(case, op), [*case.operands(), case.bias_for(op)]
    candidates, expected = finder.candidates(problem, 2**28), case.expected(op, *operands)
    assert [each.recipe["deterministic"] for each in candidates] == [False, True], problem
    for candidate in candidates:
        actual = solve(builder, problem, candidate.recipe, inputs_of(case, op, *operands))
        assert_close(actual, expected, case.result_dtype)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_solutions_run_on_a_new_handle_whichever_axes_have_one_element(open_miopen, rank, layout):
    finder, builder = open_miopen(), open_miopen()
    builder._find = mock.Mock(side_effect=AssertionError("it was saved"))
    for groups, channels, filters, taps, *sizes in itertools.product((1, 2), repeat=4 + rank):
        w = (filters * groups, channels, *(min(taps, size) for size in sizes))
        case = Case((2, channels * groups, *sizes), w, groups=groups, layout=layout)
        for op in OPS:
            assert_every_candidate_is_right(finder, builder, case, op)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_bias_and_relu_on_the_device(open_miopen, dtype, layout):
    engine = open_miopen()
    shapes = [((1, 3, 1, 1), (5, 3, 1, 1)), ((1, 1, 9, 7), (1, 1, 2, 2)), ((3, 4, 5, 19, 20), (6, 4, 1, 2, 1))]
    epilogues = [(True, False), (False, True), (True, True)]
    for (x, w), (bias, relu), op in itertools.product(shapes, epilogues, ("forward", "dgrad")):
        assert_every_candidate_is_right(engine, engine, Case(x, w, dtype, layout=layout, bias=bias, relu=relu), op)


@pytest.mark.parametrize("values", [[-np.inf, -1, 2, np.inf, np.nan], [np.nan]])
def test_relu_keeps_nan_and_clears_minus_infinity(start_with, values):
    client = start_with().client
    x, w = np.array([[[values]]], "f2"), np.ones((1, 1, 1, 1), "f2")
    ranking = client.tune("forward", x.shape, w.shape, dtype="float16", activation="relu")
    assert [each.rejection for each in ranking if each.error is not None] == [None] * (4 if len(values) > 1 else 2)
    for candidate in (each for each in ranking if not each.rejection):
        np.testing.assert_array_equal(client.forward(x, w, activation="relu", algo=candidate), np.maximum(x, 0))


@pytest.mark.parametrize("out_dtype", ["int32", "float32"])
def test_int8(open_miopen, out_dtype):
    engine = open_miopen()
    for layout, rank in itertools.product(LAYOUTS, (2, 3)):
        case = Case((2, 6, *[5] * rank), (4, 3, *[3] * rank), "int8", groups=2, layout=layout, out_dtype=out_dtype)
        assert_every_candidate_is_right(engine, engine, case, "forward")


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (70, 31, 1), (2, 255, 3), (3, 256, 1), (2, 5000, 2)])
def test_miopens_own_softmax(open_miopen, shape):
    engine, problem = open_miopen(), Softmax(DType.FLOAT32, *shape, log=False)
    x, candidate = 100 + random_array(np.random.default_rng(0), shape, "float32", 3), engine.candidates(problem, 0)[0]
    assert candidate.name == "miopenSoftmaxForward"
    assert_close(solve(engine, problem, candidate.recipe, [x]), scipy.special.softmax(wide(x), 1), "float32")


def test_recipe_that_find_no_longer_returns_keeps_its_solver_or_fails(open_miopen):
    engine, case = open_miopen(), replace(PLAIN, x=(3, 4, 7, 8))
    problem, operands = problem_of(case, "forward"), case.operands()
    inputs = inputs_of(case, "forward", *operands, None)
    with mock.patch.object(solvers, "find", return_value=[]):
        actual = solve(engine, problem, {"solver": 85, "deterministic": False}, inputs)
        with pytest.raises(EngineError, match="does not offer solver 87"):
            engine.build(problem, {"solver": 87, "deterministic": False})
    assert_close(actual, case.expected("forward", *operands), "float32")


def test_families_that_are_not_sums_of_products_are_noted(open_miopen):
    engine = open_miopen()
    with mock.patch.object(solvers, "find", return_value=[solvers.FindResult(1, family, b"") for family in range(7)]):
        candidates = engine.candidates(problem_of(PLAIN, "forward"), 0)
    direct = [each.name for each in candidates if each.notes.isdisjoint({Note.FFT, Note.WINOGRAD})]
    assert direct == ["GEMM solver 1", "direct solver 1", "implicit GEMM solver 1", "deterministic direct solver 85"]


def test_every_object_that_miopen_hands_out_is_destroyed(open_miopen):
    calls, check = Counter(), library.Library._check

    def counting(self, status, function, arguments):
        calls[function.__name__] += arguments[4]._obj.value if function.__name__ == "miopenFindSolutions" else 1
        return check(self, status, function, arguments)

    def total(*prefixes):
        return sum(count for name, count in calls.items() if name.startswith(prefixes))

    with mock.patch.object(library.Library, "_check", counting):
        engine = open_miopen()
        assert_every_candidate_is_right(engine, engine, replace(PLAIN, bias=True, relu=True), "dgrad")
        with pytest.raises(EngineError):
            engine.build(problem_of(PLAIN, "wgrad"), {"solver": 85, "deterministic": True})
    handles = 2
    assert total("miopenCreate", "miopenFindSolutions", "miopenLoadSolution") - handles == total("miopenDestroy") > 30


@pytest.mark.parametrize("seed", range(4))
def test_copies_agree_with_numpy(open_miopen, seed):
    engine, rng, paths = open_miopen(), np.random.default_rng(seed), Counter()
    engine.device.download = mock.Mock(wraps=engine.device.download)

    def window(sizes):
        """A larger shape, and slices of it that have these sizes."""
        steps = rng.choice([1, 1, 1, 1, 1, 2, -1], len(sizes)).tolist()
        starts = rng.integers(2, size=len(sizes)).tolist()
        axes = list(zip(sizes, steps, starts, strict=True))
        parts = [
            slice(at, at + size * step, step) if step > 0 else slice(size - 1, None, -1) for size, step, at in axes
        ]
        return tuple(at + size * abs(step) for size, step, at in axes), tuple(parts)

    for _ in range(100):
        sizes = rng.integers(1, 6, rng.integers(1, 5)).tolist()
        (target_shape, to), (source_shape, start) = window(sizes), window(sizes)
        converts, adds, negate, relu = (rng.random(4) < 0.15).tolist()
        target = random_array(rng, target_shape, "float32")
        source = random_array(rng, source_shape, "float16" if converts else "float32")
        views = [
            View.dense(TensorSpec(DType(array.dtype.name), array.shape))[part]
            for array, part in ((target, to), (source, start))
        ]
        copier, downloads = (
            engine.device.copier(Copy(*views, views[0] if adds else None, negate, RELU if relu else None)),
            engine.device.download,
        )
        downloads.reset_mock()

        def copy(source_at, target_at, copier=copier, views=views):
            copier(target_at + views[0].offset, source_at + views[1].offset, target_at + views[0].offset)

        actual, value = on_device(engine, [source, target], copy), source[start].astype("f4") * (-1 if negate else 1)
        value = value + target[to] if adds else value
        target[to] = np.maximum(value, 0) if relu else value
        np.testing.assert_array_equal(actual, target)
        paths["host" if downloads.call_count > 1 else "device"] += 1
    assert min(paths["host"], paths["device"]) > 15


def test_load_from_another_thread(open_miopen, tmp_path):
    engine = open_miopen()
    with ThreadPoolExecutor(1) as other:
        before = other.submit(engine.device.load).result()
        block = engine.device.allocate(4096)
        engine.device._busy_percent = tmp_path / "gpu_busy_percent"
        engine.device._busy_percent.write_text("37\n")
        after = other.submit(engine.device.load).result()
    engine.device.free(block)
    assert (before.utilisation, after.utilisation, after.used_bytes - before.used_bytes) == (None, 0.37, 4096)


def test_negating_every_fourth_element(open_miopen):
    engine, source, target = open_miopen(), np.arange(8, dtype="f4"), np.zeros(4, "f4")
    views = (View(DType.FLOAT32, (2,), (stride,)) for stride in (8, 16))
    copier = engine.device.copier(Copy(*views, negate=True))
    assert on_device(engine, [source, target], lambda start, to: copier(to, start, 0)).tolist() == [0, 0, -4, 0]
