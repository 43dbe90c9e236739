"""NaNs and infinities under the default precision, through the SDK and the adapters."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
import torch.nn.functional as F

from convserve.client import InvalidArgumentError, signal
from convserve.client import torch as remote
from tests.support.nonfinite import LARGE_FILTERS, assert_confined, poisoned
from tests.support.oracle import OPS, Case, assert_close, random_array, wide
from tests.support.servers import Server

pytestmark = pytest.mark.conformance


@pytest.fixture(scope="module")
def patient(engine, tmp_path_factory):
    """A client of a server with the time to try FFT on a problem so small that it will not win."""
    with Server(tmp_path_factory.mktemp("state"), engine=engine, tuning_seconds=10) as server:
        yield server.client


@pytest.mark.parametrize("op", OPS)
def test_no_usable_algorithm_carries_them_far(patient, engine, op):
    case = Case((2, 1, 600), (1, 1, 65), padding=32)
    operands, expected = poisoned(case, op, [0])
    near = scipy.ndimage.maximum_filter1d(np.isnan(expected), 65)
    usable = [each for each in case.tune(patient, op) if not each.rejection]
    by_kind = {each.notes: each for each in reversed(usable)}
    assert engine == "miopen" or any("fft" in notes for notes in by_kind)
    for candidate in by_kind.values():
        actual = case.call(patient, op, *operands, algo=candidate)
        if {"winograd", "zero-taps"} & set(candidate.notes):
            assert not np.isfinite(actual[np.isnan(expected)]).any()
            assert np.isfinite(actual[~near]).all()
        else:
            assert_confined(actual, expected, case.dtype)


def test_resident_filter_keeps_its_own_marks_and_no_others(patient, engine):
    if engine == "miopen":
        pytest.skip("MIOpen's FFT needs precision fast")
    client, case = patient, replace(LARGE_FILTERS[0], w=(3, 1, 65))
    ranking = case.tune(client, "forward")
    algorithm = next(each for each in ranking if "fft" in each.notes and not each.rejection)
    x, w, dy = case.operands()
    w[1, 0, 7] = np.inf
    expected, holed = case.expected("forward", x, w, dy), x.copy()
    holed[0, 0, 150] = np.nan
    with client.put(w) as resident:
        assert np.isnan(client.forward(holed, resident, padding=32, algo=algorithm)[0, :, 118:183]).all()
        actual = client.forward(x, resident, padding=32, algo=algorithm)
    assert not np.isfinite(actual[:, 1, 32:]).any()
    assert_close(actual[:, ::2], expected[:, ::2], "float32")


def assert_same(actual, expected):
    for kind in (np.isnan, np.isposinf, np.isneginf):
        np.testing.assert_array_equal(kind(actual.real), kind(expected.real))
    assert_close(actual[np.isfinite(expected)], wide(expected[np.isfinite(expected)]), actual.dtype.name)


@pytest.mark.parametrize(
    ("dtype", "values"), [("float32", [np.nan] * 2), ("float32", [np.inf, -np.inf]), ("complex64", [np.nan, 0])]
)
def test_signal_adapter_equals_scipys_sums(client, dtype, values):
    rng = np.random.default_rng(0)
    data, taps, output = (random_array(rng, size, dtype) for size in (1000, 200, 1199))
    data[[100, 130]] = output[[10, 1150]] = values
    data[900:] = taps[50] = 0

    def direct(first, second, mode):
        return scipy.signal.convolve(wide(first), wide(second), mode, method="direct")

    assert_same(signal.convolve(data, taps, client=client), direct(data, taps, "full"))
    back = signal.convolve_data_adjoint(output, taps, data.shape, client=client)
    assert_same(back, direct(output, taps[::-1].conj(), "valid"))
    holed = random_array(rng, 1000, dtype)
    holed[[3, 20]] = values
    gradient = signal.convolve_filter_adjoint(output[200:1001], holed, taps.shape, "valid", client=client)
    assert_same(gradient, direct(holed[::-1].conj(), output[200:1001], "valid"))


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_torch_adapter_equals_pytorch_in_both_passes(client, name):
    torch.manual_seed(0)
    x, w = torch.randn(1, 1, 900), torch.randn(1, 1, 100)
    x[0, 0, [200, 600, 620]] = torch.tensor([np.nan, np.inf, -np.inf])
    results = []
    for given, function, more in ((x, getattr(remote, name), {"client": client}), (x.double(), getattr(F, name), {})):
        given = given.clone().requires_grad_()
        y = function(given, w.to(given.dtype), **more)
        dy = torch.ones_like(y)
        dy[0, 0, [150, 500]] = torch.tensor([np.nan, np.inf], dtype=y.dtype)
        results.append((y.detach().numpy(), torch.autograd.grad(y, given, dy)[0].numpy()))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


def test_adapters_pass_on_a_precision(client, monkeypatch):
    x, w, asked = np.full((1, 1, 9), np.nan, np.float32), np.ones((1, 1, 3), np.float32), []
    forward = client.forward
    monkeypatch.setattr(
        client, "forward", lambda *given, **more: asked.append(more["precision"]) or forward(*given, **more)
    )
    signal.convolve(x[0, 0], w[0, 0], precision="fast", client=client)
    remote.conv1d(torch.from_numpy(x), torch.from_numpy(w), precision="full", client=client)
    assert asked == ["fast", "full"]
    with pytest.raises(InvalidArgumentError, match="precision is 'best'"):
        signal.convolve([1, 2], [1], precision="best", client=client)
