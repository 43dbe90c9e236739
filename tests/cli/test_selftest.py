import os
import re
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

from convserve.cli import definitions, selftest
from convserve.cli.common import CommandError
from convserve.client import Client
from convserve.core.dtypes import DType
from tests.support.docs import ROOT
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import run_command


@pytest.mark.slow
def test_passes_on_the_cpu_engine():
    done = run_command("selftest", "--engine", "cpu")
    assert done.returncode == 0, done.stderr
    assert f"numpy {np.__version__}" in done.stdout
    assert done.stdout.count("\nok ") == 22
    assert done.stdout.endswith("The cpu engine passed all 22 checks that it supports.\n")


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_miopen_without_rocm_says_what_to_install():
    done = run_command("selftest", "--engine", "miopen")
    assert done.returncode == 1
    assert "miopen is unusable: " in done.stderr and "install rocm" in done.stderr.lower()


def pinned_cudnn():
    (pin,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["pinned"]
    return re.search(r"==(\d+\.\d+\.\d+)", pin)[1]


def test_no_warning_for_the_pinned_cudnn_or_another_engine():
    assert selftest.untested_cudnn({"cudnn": pinned_cudnn(), "nvrtc": "13.0"}) is None
    assert selftest.untested_cudnn({"numpy": np.__version__}) is None


def test_another_cudnn_is_named_with_the_cure_and_fails_nothing(monkeypatch, capsys):
    info, first = Client.info, next(selftest._checks())
    monkeypatch.setattr(Client, "info", lambda client: replace(info(client), versions={"cudnn": "9.99.1"}))
    monkeypatch.setattr(selftest, "_checks", lambda: [first])
    selftest.selftest("cpu")
    output = capsys.readouterr().out
    assert re.search(rf"Warning: cuDNN is 9.99.1, .* only with {pinned_cudnn()}\. .*convserve\[cuda,pinned\]", output)
    assert "passed all 2 checks" in output


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_definitions_agree_with_pytorch_and_scipy(dtype):
    geometry = definitions.Geometry((2, 4, 9, 8), (6, 2, 3, 2), stride=2, padding=(1, 2), dilation=2, groups=2)
    case = Case(geometry.x, geometry.w, dtype, 2, ((1, 2), (1, 2)), 2, 2)
    operands = case.operands()
    for op in OPS:
        assert_close(geometry.results(*operands)[op], case.expected(op, *operands), dtype)
    x = operands[0].real
    assert_close(definitions.log_softmax(x, 1), scipy.special.log_softmax(x, 1), "float64")


def test_wrong_numbers_nans_errors_and_retuning_each_fail(client, capsys):
    x = np.zeros((1, 977), "f4")
    right = selftest.Check(
        "even", DType.FLOAT32, lambda client, **more: client.softmax(x, **more), np.full(x.shape, 1 / 977)
    )
    checks = [
        right,
        right,
        replace(right, expected=right.expected * 1.001),
        replace(right, call=lambda client, **more: client.softmax(x * np.nan, **more)),
        replace(right, call=lambda client, **more: client.softmax(x, axis=7, **more)),
    ]
    outcomes = [selftest.run(client, check, from_cache=True) for check in checks]
    assert [outcome.status for outcome in outcomes] == ["FAILED", "ok", "FAILED", "FAILED", "FAILED"]
    with pytest.raises(CommandError, match="4 of 5 checks failed on the cpu engine"):
        selftest.report("cpu", checks, outcomes)
    assert "axis is 7" in capsys.readouterr().out
