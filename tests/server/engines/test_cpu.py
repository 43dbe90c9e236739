"""The CPU engine's short cuts: operands used where they lie, flat sums in dgrad, narrow sums in wgrad, and threads."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from convserve.server.engines.cpu import provider as cpu
from convserve.server.engines.cpu import threads
from convserve.server.engines.tiles import whole
from tests.support.inprocess import CpuEngine, inputs_of, problem_of, run_plan
from tests.support.oracle import OPS, Case, assert_close, relative_error

CASES = {
    "pointwise": Case((3, 4, 6, 5), (6, 4, 1, 1), bias=True, relu=True),
    "pointwise-grouped": Case((3, 4, 6, 5), (6, 2, 1, 1), groups=2),
    "pointwise-padded": Case((2, 4, 4, 5), (6, 4, 1, 1), padding=1),
    "pointwise-strided": Case((2, 4, 8, 7), (6, 4, 1, 1), stride=2),
    "dense": Case((5, 4, 1, 1), (6, 4, 1, 1), "float64"),
    "unpadded": Case((2, 3, 12, 11), (4, 3, 3, 3)),
    "half": Case((2, 3, 10, 9), (4, 3, 3, 3), "float16", padding=1),
    "strided": Case((2, 3, 16, 15), (4, 3, 3, 3), stride=2, padding=((1, 0), (1, 1))),
    "phases-that-no-tap-reaches": Case((2, 2, 19, 20), (4, 1, 3, 2), stride=(2, 3), dilation=(2, 1), groups=2),
    "windows-in-the-padding": Case((2, 2, 2, 3), (3, 2, 1, 2), stride=(7, 2), padding=3),
    "volume": Case((1, 2, 9, 8, 9), (3, 2, 2, 2, 3), stride=(1, 1, 2)),
}


def results(case, op, operands, tiles):
    engine, problem = CpuEngine(), problem_of(case, op)
    inputs = inputs_of(case, op, *operands)
    before = [array.tobytes() for array in inputs]
    for algorithm, tile, count in itertools.product(("im2col", "taps"), tiles, (1, 3)):
        plan = engine.build(problem, {"algorithm": algorithm, "tile": tile, "threads": count})
        yield run_plan(plan, problem, inputs)
    assert [array.tobytes() for array in inputs] == before


def whole_and_halved(case, op):
    """Each way to cut some of the axes in two."""
    return list(itertools.product(*({size, -(-size // 2)} for size in whole(problem_of(case, op)))))


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("name", CASES)
def test_blocks_of_any_shape_agree_with_pytorch(name, layout):
    for op in OPS:
        case = replace(CASES[name], layout=layout)
        case = case if op == "forward" else replace(case, bias=False, relu=False)
        operands, tiles = [*case.operands(), case.bias_for(op)], whole_and_halved(case, op)
        expected = case.expected(op, *operands)
        for actual in results(case, op, operands, [*tiles, (1, *tiles[0][1:])]):
            assert_close(actual, expected, case.dtype)


@pytest.mark.parametrize("name", ["unpadded", "strided", "phases-that-no-tap-reaches"])
@pytest.mark.parametrize("operand", [1, 2], ids=["w", "dy"])
def test_nan_in_dgrad_stays_local(name, operand):
    case = CASES[name]
    ones = [np.ones_like(array) for array in case.operands()]
    marked, poisoned = list(ones), [array.copy() for array in ones]
    marked[operand] = np.zeros_like(ones[operand])
    marked[operand][0, 0, -1, -1], poisoned[operand][0, 0, -1, -1] = 1, np.nan
    dependents = case.expected("dgrad", *marked) != 0
    for dx in results(case, "dgrad", [*poisoned, None], whole_and_halved(case, "dgrad")):
        np.testing.assert_array_equal(np.isnan(dx), dependents)


@pytest.mark.parametrize("blocks", [1, 2, 32, 33, 1000])
def test_blocks_of_wgrad_add_up_without_drifting(blocks):
    case = Case((blocks, 2, 1), (3, 2, 1))
    operands = [np.full_like(array, value) for array, value in zip(case.operands(), (0.3, 0.7, 0.1), strict=True)]
    for dw in results(case, "wgrad", [*operands, None], [(1, 1)]):
        assert relative_error(dw, case.expected("wgrad", *operands)) < 1e-6


@pytest.mark.parametrize("op", OPS)
def test_threaded_candidates_fit_the_workspace_and_repeat_their_bits(op, monkeypatch):
    engine, case, limit = CpuEngine(), Case((3, 32, 40, 40), (32, 32, 3, 3), padding=1), 4 * 2**20
    problem, operands = problem_of(case, op), [*case.operands(), None]
    monkeypatch.setattr(cpu, "thread_count", lambda: 1)
    alone = engine.candidates(problem, limit)
    monkeypatch.setattr(cpu, "thread_count", lambda: 16)
    candidates = engine.candidates(problem, limit)
    threaded = [each for each in candidates if each not in alone]
    assert threaded
    assert candidates[0] == alone[0]
    for candidate in threaded:
        plan = engine.build(problem, candidate.recipe)
        assert plan.workspace_bytes <= limit
        first, second = (run_plan(plan, problem, inputs_of(case, op, *operands)) for _ in range(2))
        assert_close(first, case.expected(op, *operands), case.dtype)
        assert first.tobytes() == second.tobytes()


@pytest.fixture
def two_threads(monkeypatch):
    """Returns the thread counts that BLAS is given."""
    counts = []
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(threads, "thread_count", lambda: 2)
        monkeypatch.setattr(threads, "_pool", lambda: pool)
        monkeypatch.setattr(threads, "_blas_control", lambda verb: counts.append)
        yield counts


def test_failed_task_gives_blas_its_threads_back_after_the_others_end(two_threads):
    both_run = threading.Barrier(2, timeout=60)

    def fail():
        both_run.wait()
        raise MemoryError

    with pytest.raises(MemoryError):
        threads.run_all([fail, lambda: (both_run.wait(), two_threads.append("ended"))])
    assert two_threads == [1, "ended", 2]


@pytest.mark.filterwarnings("error")
def test_overflow_on_a_thread_is_quiet(two_threads):
    case = Case((4, 2, 5), (2, 2, 1))
    operands = [np.full_like(array, 1e30) for array in case.operands()]
    for y in results(case, "forward", [*operands, None], [(1, 5)]):
        assert np.isposinf(y).all()
