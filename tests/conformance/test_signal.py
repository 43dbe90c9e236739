import inspect

import numpy as np
import pytest
import sigpy

from convserve.client import InvalidArgumentError, signal
from tests.support.oracle import assert_close, random_array, wide

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("multi_channel", [False, True])
@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("dtype", "strided", "batch"),
    [("float32", False, ()), ("float64", True, (2,)), ("complex64", True, (2, 3)), ("complex128", False, (2,))],
)
def test_matches_sigpy(client, served_or_refused, dtype, strided, batch, rank, mode, multi_channel):
    rng = np.random.default_rng(rank)
    data = random_array(rng, (*batch, *[3] * multi_channel, *(9, 6, 7)[:rank]), dtype)
    filt = random_array(rng, (*[2, 3] * multi_channel, *(4, 3, 2)[:rank]), dtype)
    options = (mode, (2, 1, 3)[:rank] if strided else None, multi_channel)
    expected = sigpy.convolve(wide(data), wide(filt), *options)
    output = random_array(rng, expected.shape, dtype)

    with served_or_refused(dtype):
        assert_close(signal.convolve(data, filt, *options, client=client), expected, dtype)
        assert_close(
            signal.convolve_data_adjoint(output, filt, data.shape, *options, client=client),
            sigpy.convolve_data_adjoint(wide(output), wide(filt), data.shape, *options),
            dtype,
        )
        assert_close(
            signal.convolve_filter_adjoint(output, data, filt.shape, *options, client=client),
            sigpy.convolve_filter_adjoint(wide(output), wide(data), filt.shape, *options),
            dtype,
        )


@pytest.mark.parametrize("name", ["convolve", "convolve_data_adjoint", "convolve_filter_adjoint"])
def test_signature_is_sigpys_plus_client_and_precision(name):
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (signal, sigpy)
    )
    assert ours == [*theirs, ("client", None), ("precision", None)]


@pytest.mark.parametrize(("first", "second"), [("complex64", "float64"), ("float32", "float64"), ("int32", "int32")])
def test_mixed_dtypes_give_sigpys_dtype(client, served_or_refused, first, second):
    rng = np.random.default_rng(0)
    data, filt = random_array(rng, 20, first), random_array(rng, 5, second)
    with served_or_refused("float64"):
        assert_close(signal.convolve(data, filt, client=client), sigpy.convolve(data, filt), first)


def test_integers_are_exact_or_refused(client, served_or_refused):
    rng = np.random.default_rng(0)
    data, filt = rng.integers(2**22, size=20_000), rng.integers(2**21, size=1000)
    with served_or_refused("float64"):
        np.testing.assert_array_equal(signal.convolve(data, filt, client=client), np.convolve(data, filt), strict=True)
        assert signal.convolve(np.ones(200, bool), np.ones(200, bool), client=client).max() == 200
    with pytest.raises(InvalidArgumentError, match="past 2"):
        signal.convolve([2**53 + 1], [1], client=client)


def test_wider_filter_is_not_narrowed_first(client, served_or_refused):
    with served_or_refused("float64"):
        assert signal.convolve(np.array([2**-10], "f2"), [102400.0], client=client).tolist() == [100]


def test_real_data_keeps_a_complex_filters_imaginary_part(client, served_or_refused):
    with served_or_refused("complex128"):
        assert_close(signal.convolve([1.0, 2.0], [1j, 1], client=client), np.array([1j, 1 + 2j, 2]), "complex128")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "valid"}, "larger than data"),
        ({"mode": "same"}, "mode is 'same'"),
        ({"strides": (1, 1)}, "strides is"),
    ],
)
def test_refusals(client, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        signal.convolve(np.ones(3), np.ones(5), **options, client=client)


def test_transposed_output_is_refused_rather_than_reshaped(client):
    with pytest.raises(InvalidArgumentError, match=r"output has shape \(5, 4\)"):
        signal.convolve_data_adjoint(np.ones((5, 4)), np.ones((2, 2)), (3, 4), client=client)
