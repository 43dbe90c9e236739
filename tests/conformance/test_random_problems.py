from dataclasses import replace

import numpy as np
import pytest

from tests.support.oracle import OPS, TOLERANCES, Case, assert_close, random_case, to_layout, wide

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("seed", range(96))
def test_real_problem_agrees_with_float64(client, served_or_refused, seed):
    case = random_case(seed)
    for op in OPS:
        with served_or_refused(case.dtype):
            case.check(client, op)


@pytest.mark.parametrize("seed", range(100, 124))
def test_complex_problem_agrees_with_float64(client, served_or_refused, seed):
    case = random_case(seed, ("complex64", "complex128"))
    for op in OPS:
        with served_or_refused(case.dtype):
            case.check(client, op)


@pytest.mark.parametrize("seed", range(200, 224))
def test_int8_problem_is_exact(client, seed):
    random_case(seed, ("int8",)).check(client, "forward")


@pytest.mark.parametrize("seed", range(300, 312))
def test_three_directions_are_adjoint(client, widest, seed):
    case = random_case(seed, widest)
    case = replace(case, bias=False, relu=False)
    x, w, dy = case.operands()
    y, dx, dw = (case.call(client, op, x, w, dy) for op in OPS)
    product = np.vdot(to_layout(dy, case.layout), y)
    allowed = TOLERANCES[case.dtype] * np.linalg.norm(dy) * np.linalg.norm(y)
    assert abs(np.vdot(dx, to_layout(x, case.layout)) - product) <= allowed
    assert abs(np.vdot(dw, case.w_form(w)) - product) <= allowed


@pytest.mark.parametrize("seed", range(400, 415))
def test_backward_gives_all_three_gradients(client, served_or_refused, seed):
    case = random_case(seed, ("float16", "bfloat16", "float32", "float64", "complex64"))
    case = replace(case, bias=False, relu=False)
    x, w, dy = case.operands()
    with served_or_refused(case.dtype):
        dx, dw, db = client.backward(
            to_layout(dy, case.layout), to_layout(x, case.layout), case.w_form(w), **case.keywords
        )
        precision = case.policy["precision"]
        assert_close(dx, case.expected("dgrad", x, w, dy), case.dtype, precision)
        assert_close(dw, case.expected("wgrad", x, w, dy), case.dtype, precision)
        assert_close(db, wide(dy).sum((0, *range(2, dy.ndim))), case.dtype, precision)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 16, 12, 12), (16, 16, 3, 3), "float16", padding=1, bias=True, relu=True),
        Case((2, 6, 9, 11), (10, 3, 3, 2), "float32", (2, 1), ((1, 0), (2, 1)), (1, 2), 2, "channels_last"),
        Case((1, 3, 6, 7, 5), (5, 3, 3, 3, 3), "bfloat16", padding=1, flip=True),
        Case((2, 2, 40), (3, 2, 9), "complex64", 2, 4, bias=True),
    ],
    ids=lambda case: case.dtype,
)
def test_every_usable_candidate_is_right_when_pinned(client, case, op):
    usable = [candidate for candidate in case.tune(client, op) if candidate.rejection is None]
    assert usable
    for candidate in usable:
        reports = []
        case.check(client, op, algo=candidate, on_stats=reports.append)
        assert reports[0].algorithm_id == candidate.algorithm_id


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["complex64", "float16"])
def test_problem_whose_rewrites_outgrow_the_workspace_is_split(client, op, dtype):
    out_dtype = "float32" if dtype == "float16" else None
    case = Case((3, 4, 90, 70), (6, 2, 3, 4), dtype, (2, 1), ((2, 0), (1, 3)), groups=2, bias=True, out_dtype=out_dtype)
    reports = []
    case.check(client, op, workspace_limit=2**17, on_stats=reports.append)
    assert "tiles of" in reports[0].algorithm
