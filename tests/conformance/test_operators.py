"""Each of `Graph`'s operators against PyTorch, and the values and dtypes that are easy to get wrong."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
import tritonclient.grpc as triton

from convserve.client import Graph
from tests.support.operator_cases import CASES, assert_right, case
from tests.support.oracle import relative_error

pytestmark = pytest.mark.conformance

OTHER_DTYPES = [pytest.param(name, marks=pytest.mark.slow) for name in ("float32", "bfloat16", "float64")]


def of_one_input(build, dtype="float32", /, **described):
    graph = Graph(dtype)
    results = build(graph, graph.input("x", **described))
    for at, result in enumerate(results if isinstance(results, list) else [results]):
        graph.output(f"y{at}", result)
    return graph


@pytest.mark.parametrize("dtype", ["float16", *OTHER_DTYPES])
@pytest.mark.parametrize("name", CASES)
def test_operator(any_client, load, served_or_refused, name, dtype):
    graph, x, expected = case(name, dtype)
    with served_or_refused(dtype if name == "dense" else "float32"):
        assert_right(load(any_client, graph, tuning="off")(x), expected, dtype)


@pytest.mark.parametrize("name", ["silu", "gelu", "tanh", "erf", "softplus", "sigmoid", "relu", "abs", "exp", "elu"])
def test_activation_of_extreme_values(any_client, load, name):
    x = np.float32([np.nan, np.inf, -1e30, 1e30, -200, -80, -10, -1e-20, 0, 1e-6, 10, 80])
    y = load(any_client, of_one_input(lambda g, x: getattr(g, name)(x), shape=[-1]))(x)
    expected = (getattr(F, name, None) or getattr(torch, name))(torch.from_numpy(x).double()).float().numpy()
    np.testing.assert_allclose(y[[0, *range(2, 12)]], expected[[0, *range(2, 12)]], 2e-5, 1e-22)
    assert y[1] == {"tanh": 1, "erf": 1, "sigmoid": 1}.get(name, np.inf)


def test_reductions_keep_a_nan_in_its_own_row(any_client, load):
    def build(g, x):
        return [g.max(x, 1), g.argmax(x, 1), g.argmin(x, 1), g.softmax(x), g.log_softmax(x), g.layer_norm(x)]

    x = np.float32([[1, np.nan, 3, np.nan], [2, 2, -np.inf, 0], [0, -30, -30, -40]])
    given = torch.from_numpy(x).double()
    expected = [given.amax(1), given.argmax(1), given.argmin(1), given.softmax(1)]
    expected += [scipy.special.log_softmax(given.numpy(), 1), F.layer_norm(given, (4,))]
    for got, want in zip(load(any_client, of_one_input(build, channels=4, spatial_axes=0))(x), expected, strict=True):
        np.testing.assert_allclose(got, want, 2e-3 if got.ndim == 2 else 0)


@pytest.mark.parametrize("size", [8, 700])
def test_normalisation_of_a_large_mean_with_an_outlier_first(any_client, load, size):
    x = np.random.default_rng(0).normal(1000, 1, (1, 2, size, size)).astype("f4")
    x[0, 1, 0, 0] = 0
    y = load(any_client, of_one_input(lambda g, x: g.instance_norm(x), channels=2))(x)
    assert relative_error(y, F.instance_norm(torch.from_numpy(x).double()).numpy()) < 3e-4


def test_float16_keeps_its_constants_and_its_steps_in_float32(any_client, load):
    def build(g, x):
        return g.divide(g.multiply(g.cast(x), 1e6), g.add(np.full(20, 65535e6), 1e-9))

    x = np.arange(65516, 65536, dtype="u2")
    y = load(any_client, of_one_input(build, "float16", shape=[20], dtype="uint16"))(x)
    np.testing.assert_allclose(y, x / 65535, 1e-3)


def test_cast_to_integers_saturates(any_client, load):
    x = np.float32([np.nan, -np.inf, -300.7, -0.9, 1.9, 3e9, np.inf])
    graph = of_one_input(lambda g, x: [g.cast(x, name) for name in ("uint8", "int32", "bool")], shape=[-1])
    assert [each.tolist() for each in load(any_client, graph)(x)] == [
        [0, 0, 0, 0, 1, 255, 255],
        [0, -(2**31), -300, 0, 1, 2**31 - 1, 2**31 - 1],
        [True] * 7,
    ]


def test_pixels_in_and_labels_out_by_every_way_of_calling(server, client, load):
    def build(g, x):
        return g.argmax(g.multiply(g.cast(g.transpose(x, (0, 3, 1, 2))), [[[1]], [[2]], [[4]]]), 1)

    program = load(client, of_one_input(build, "float16", shape=[-1, -1, -1, 3], dtype="uint8"))
    x = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype="u1")
    expected = (x * [1, 2, 4]).argmax(-1)
    assert (program.info.input_dtypes, program.info.output_dtypes) == ({"x": "uint8"}, {"y0": "int64"})
    np.testing.assert_array_equal(program(x), expected, strict=True)
    np.testing.assert_array_equal(program(client.put(x), keep=True).numpy(), expected, strict=True)
    assert program(x[:0]).shape == (0, 5, 7)
    job = server.client.submit(server.client.program(program.name), [x])
    np.testing.assert_array_equal(*job.results(), expected, strict=True)
    job.delete()
    with triton.InferenceServerClient(server.address) as other:
        metadata, config = other.get_model_metadata(program.name), other.get_model_config(program.name, as_json=True)
        assert (metadata.inputs[0].datatype, metadata.outputs[0].datatype) == ("UINT8", "INT64")
        assert [config["config"][side][0]["data_type"] for side in ("input", "output")] == ["TYPE_UINT8", "TYPE_INT64"]
        given = triton.InferInput("x", list(x.shape), "UINT8").set_data_from_numpy(x)
        np.testing.assert_array_equal(other.infer(program.name, [given]).as_numpy("y0"), expected, strict=True)
