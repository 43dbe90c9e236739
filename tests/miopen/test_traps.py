"""Each test shows a surprise in the real MIOpen, and then that the server is not caught by it."""

import json
import signal

import numpy as np
import pytest

from convserve.client import InvalidArgumentError, NoAlgorithmError
from tests.miopen import experiments
from tests.support.oracle import Case
from tests.support.servers import run_command

PLAIN = Case((2, 4, 8, 8), (4, 4, 3, 3))
WIDE = Case((2, 16, 10, 10), (16, 16, 3, 3))
GFX942 = "gfx942:sramecc+:xnack-"


def test_unsupported_problems_succeed_with_no_solutions(experiment, start_with):
    counts = experiment(experiments.solver_counts_of_what_it_lacks).result
    assert (counts.pop("int8"), counts["int8 dgrad"]) == (1, 0)
    assert set(counts) == {"int8 dgrad", "float64", "two layouts", "1-D"} and set(counts.values()) <= {0, "error"}

    client = start_with(MIOPEN_DEBUG_CONV_DIRECT_NAIVE_CONV_WRW="0").client
    with pytest.raises(NoAlgorithmError, match=r"cannot solve wgrad .*: it lists no algorithm"):
        PLAIN.check(client, "wgrad")
    PLAIN.check(client, "forward")


def test_what_it_lacks_is_rewritten_or_refused(client):
    reports = []
    Case((2, 4, 9), (4, 4, 3), padding=((0, 2),), filter_layout="channels_last").check(
        client, "forward", on_stats=reports.append
    )
    assert reports[0].algorithm.startswith("channels-first, padded x > as 2-D > ")
    with pytest.raises(NoAlgorithmError, match="does not compute in float64"):
        Case(PLAIN.x, PLAIN.w, "float64").check(client, "forward")
    with pytest.raises(InvalidArgumentError, match="int8"):
        Case(PLAIN.x, PLAIN.w, "int8").check(client, "dgrad")


def test_find_db_ignores_determinism(experiment, start_with):
    afresh, afterwards = (
        experiment(experiments.deterministic_find, warm, **experiments.SKIPPING).result for warm in (False, True)
    )
    assert (afresh, sorted(afterwards)) == ([85], [80, 85])

    client, reports = start_with(**experiments.SKIPPING).client, []
    assert {each.algorithm: each.rejection for each in WIDE.tune(client, "forward")} == {
        "implicit GEMM solver 80": "leaves 2048 numbers unwritten or not finite",
        "direct solver 85": None,
        "deterministic direct solver 85": None,
    }
    WIDE.check(client, "forward", deterministic=True, on_stats=reports.append)
    assert reports[0].algorithm == "deterministic direct solver 85"


def test_saved_solution_forgets_determinism(experiment, client):
    saved = bytes.fromhex(experiment(experiments.saved_when_deterministic).result)
    assert b"gfx90aFp16alt" in saved and b"deterministic" not in saved.lower()

    ranking = Case(PLAIN.x, PLAIN.w, policy={"deterministic": True}).tune(client, "forward")
    assert {each.algorithm: each.rejection for each in ranking} == {
        "deterministic direct solver 85": None,
        "direct solver 85": "deterministic forbids nondeterministic",
    }


def test_find_db_ignores_the_workspace_limit(experiment, start_with):
    afresh, afterwards = (
        experiment(experiments.workspaces_found_with_none_allowed, warm, MIOPEN_FIND_MODE="NORMAL", **experiments.GEMM)
        for warm in (False, True)
    )
    assert max(afresh.result) == 0 < max(afterwards.result)

    client = start_with(MIOPEN_FIND_MODE="NORMAL", **experiments.GEMM).client
    ample, lean = (
        client.tune("forward", PLAIN.x, PLAIN.w, dtype="float32", workspace_limit=limit) for limit in (2**20, 0)
    )
    assert {each.algorithm for each in ample if each.workspace_bytes} > {"GEMM solver 91"}
    assert "GEMM solver 91" not in [each.algorithm for each in lean]
    assert {each.workspace_bytes for each in lean if not each.rejection} == {0}
    PLAIN.check(client, "forward", workspace_limit=0)


def test_solution_of_another_architecture_loads(experiment, start_with, tmp_path):
    saved = experiment(experiments.saved_when_deterministic).result
    assert experiment(experiments.load, saved, HIP_DOUBLE_ARCHITECTURE=GFX942).result == GFX942

    def solutions():
        return [file for file in (tmp_path / "state/kernels").iterdir() if file.is_file()]

    reports, counts = [], []
    for environment in ({}, {"HIP_DOUBLE_ARCHITECTURE": GFX942}):
        with start_with(**environment) as server:
            PLAIN.check(server.client, "forward", tuning="off", on_stats=reports.append)
        counts.append(len(solutions()))
    assert ([report.cache_hit for report in reports], counts) == ([False, False], [1, 2])
    # What a client or an imported cache can name holds no solution.
    for entry in (tmp_path / "state").rglob("*.json"):
        assert json.loads(entry.read_text())["trials"][0]["recipe"]["kernel"] == {"solver": 85, "deterministic": False}


def test_bad_groups_and_shapes_crash_it_or_pass(experiment, client):
    assert experiment(experiments.no_groups).status == -signal.SIGFPE
    assert experiment(experiments.unchecked_shapes).result == [1, [2, 4, 1, 1]]

    (x, w, dy), restarts = PLAIN.operands(), client.info().restarts
    with pytest.raises(InvalidArgumentError, match="groups is 0"):
        client.forward(x, w, groups=0)
    with pytest.raises(InvalidArgumentError, match="dy"):
        client.dgrad(dy[..., :5, :5], w, x.shape)
    with pytest.raises(InvalidArgumentError, match="w spans"):
        client.forward(x[..., :2, :2], w)
    assert client.info().restarts == restarts


def test_initialising_resets_groups_and_attributes(experiment):
    ours, reset = experiment(experiments.groups_and_attributes_before_and_after_initialising).result
    assert (ours, reset) == ([2, 1, 0], [1, 0, -1])


def test_second_mode_transposes_and_does_not_flip(experiment, client):
    assert experiment(experiments.output_shapes_by_mode).result == [[2, 4, 6, 6], [2, 4, 10, 10]]

    x, w = np.array([[[1, 2, 3]]], "f4"), np.array([[[10, 1]]], "f4")
    assert client.forward(x, w).tolist() == [[[12, 23]]]
    assert client.forward(x, w, flip=True).tolist() == [[[21, 32]]]
    assert client.conv_transpose(x, w).tolist() == [[[10, 21, 32, 3]]]


def test_release_without_the_math_type_is_asked_once_and_still_serves(experiment):
    done = experiment(experiments.forbid_tf32_as_a_later_release_would)
    assert (done.result, done.stderr.count("Attribute [3] does not exist")) == ([1, 1], 1)


def test_failures_are_status_7_with_the_reason_on_standard_error(experiment, monkeypatch):
    assert experiment(experiments.create_handle, HIP_DOUBLE_DEVICES="0").result == 7
    done = experiment(experiments.failure_message)
    assert "miopenLoadSolution: miopenStatusUnknownError" in done.result and "standard error" in done.result
    assert "parse" in done.stderr

    monkeypatch.setenv("HIP_DOUBLE_DEVICES", "0")
    assert "finds no AMD GPU (hipErrorNoDevice)" in run_command("selftest", "--engine", "miopen").stderr
