"""`convserve.client.scipy` against SciPy."""

import inspect

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from convserve.client import InvalidArgumentError
from convserve.client.scipy import ndimage, passes, signal
from tests.support.scipy_cases import Call, assert_same, ndimage_call, signal_call
from tests.support.servers import eventually

pytestmark = pytest.mark.conformance

SEEDS = [*range(144), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(144, 720))]


@pytest.fixture
def client(client, widest):
    if "float64" not in widest:
        pytest.skip("integers and float64 need an engine that computes in float64")
    return client


@pytest.mark.parametrize("seed", SEEDS)
def test_random_filter(client, seed):
    call = ndimage_call(seed)
    call.check(call.run(client))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_convolution(client, seed):
    call = signal_call(seed)
    call.check(call.run(client))


def test_single_precision_needs_no_float64(any_client):
    image = np.random.default_rng(0).integers(0, 4096, (20, 30), "u2")
    call = Call("ndimage.convolve", (image, np.arange(12.0).reshape(3, 4)), {"output": np.float32})
    call.check(call.run(any_client))


@pytest.mark.parametrize(("ours", "theirs"), [(ndimage, scipy.ndimage), (signal, scipy.signal)])
def test_signatures_are_scipys(ours, theirs):
    def described(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for name in ours.__all__:
        client = ("client", inspect.Parameter.KEYWORD_ONLY, None)
        assert described(getattr(ours, name)) == [*described(getattr(theirs, name)), client]


RANDOM = np.random.default_rng(0)
VOLUME, IMAGE = RANDOM.integers(0, 65_536, (9, 30, 31), "u2"), RANDOM.standard_normal((40, 41), "f4")
HOLES = np.where(RANDOM.random(IMAGE.shape) < 0.002, np.nan, IMAGE)


@pytest.mark.parametrize(
    "call",
    [
        Call("ndimage.convolve", (VOLUME, RANDOM.integers(0, 3, (8, 15, 16))), {}),
        Call("ndimage.convolve", (VOLUME, RANDOM.random((3, 4))), {"axes": (2, 0), "origin": (1, 0)}),
        Call("ndimage.correlate", (HOLES, np.eye(15)), {}),
        Call("ndimage.correlate", (IMAGE, [[np.nan, 1], [2, 1e-20]]), {}),
        Call("ndimage.correlate", (IMAGE, RANDOM.random((3, 2)) * 1j), {"mode": "constant", "cval": 2.0}),
        Call("ndimage.correlate", (IMAGE.astype(">f4").T[::-1], np.ones((2, 2))), {}),
        Call("ndimage.correlate", (IMAGE > 0, np.ones((2, 2))), {}),
        Call("ndimage.gaussian_filter", (RANDOM.random((4, 5, 3, 6, 2)), 1), {}),
        Call("ndimage.gaussian_filter", (RANDOM.random((4, 5, 3, 6, 2)), 1), {"axes": (0, 2, 3)}),
        Call("ndimage.gaussian_filter", (VOLUME.astype("u4"), 1.5), {}, slack=3),
        Call("ndimage.gaussian_filter", (VOLUME, 0), {"output": "float32"}),
        Call("ndimage.gaussian_filter", (np.zeros((0, 4)), 1), {}),
        Call("ndimage.uniform_filter", (np.full((9, 9), 7, "u1"), 7), {}),
        Call("signal.convolve", ([1, 2, 3], [0, 1, 5]), {}),
        Call("signal.convolve", (VOLUME.ravel().astype("i8"), VOLUME[0].ravel().astype("i8")), {"method": "direct"}),
        Call("signal.convolve", (np.array([1.0, np.nan]), np.arange(9.0)), {"method": "direct"}),
        Call("signal.convolve", (np.array([True, False, True]), np.ones(2, bool)), {}),
        Call("signal.fftconvolve", (IMAGE, RANDOM.random((16, 14))), {"mode": "same"}),
    ],
    ids=lambda call: call.name,
)
def test_unusual_call(client, call):
    call.arguments = tuple(np.asarray(each) if isinstance(each, list) else each for each in call.arguments)
    call.check(call.run(client))


def test_output_may_be_the_input(client):
    image, expected = IMAGE.copy(), scipy.ndimage.laplace(IMAGE)
    assert ndimage.laplace(image, image, client=client) is image
    assert_same(image, expected)


def test_a_flat_image_keeps_its_value(client):
    assert (ndimage.gaussian_filter(np.full((9, 9, 9), 1000, "u2"), 1.7, client=client) == 1000).all()


def test_passes_move_the_camera_data_once(start_server):
    server = start_server()
    ndimage.gaussian_filter(VOLUME, 1, output="float32", client=server.client)
    moved = [server.metric("convserve_tensor_bytes_total", direction=way) for way in ("received", "sent")]
    assert moved == [VOLUME.nbytes + 3 * 9 * 4, VOLUME.size * 4]
    eventually(lambda: server.client.info().resident_bytes == 0)


def test_large_data_is_freed_before_the_call_returns(start_server, monkeypatch):
    client = start_server().client
    monkeypatch.setattr(passes, "_MAX_BYTES_FREED_LATER", 0)
    ndimage.gaussian_filter(VOLUME, 1, output="float32", client=client)
    assert client.info().resident_bytes == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("ndimage.convolve", (VOLUME, np.ones((3, 3))), {}), "filter has 2 axes, but 3 are to be filtered"),
        (Call("ndimage.convolve", (np.ones((2,) * 4), np.ones((2,) * 4)), {}), "at most 3"),
        (Call("ndimage.convolve", (IMAGE, np.ones((4, 4))), {"origin": 2}), "use -2 to 1"),
        (Call("ndimage.convolve", (IMAGE, np.ones((0, 4))), {}), "may be empty"),
        (Call("ndimage.sobel", (IMAGE,), {"mode": "edge"}), "use one of reflect, constant, nearest"),
        (Call("ndimage.sobel", (IMAGE, 2), {}), "has 2 axes"),
        (Call("ndimage.sobel", (IMAGE,), {"output": np.empty(3)}), "output has shape"),
        (Call("ndimage.sobel", (np.array(["a"]),), {}), "array of numbers"),
        (Call("ndimage.gaussian_filter", (IMAGE, [1, 2, 3]), {}), "sigma has 3 values"),
        (Call("ndimage.gaussian_filter", (IMAGE, np.nan), {}), "sigma is nan"),
        (Call("ndimage.laplace", (IMAGE,), {"axes": (0, -2)}), "twice"),
        (Call("signal.convolve", (np.ones((2, 5)), np.ones((5, 2)), "valid"), {}), "at least as large"),
        (Call("signal.convolve", (IMAGE, np.ones(3)), {}), "the same number"),
        (Call("signal.convolve", (np.array([2**60, 1]), np.array([3, 1])), {}), "exact only below"),
        (Call("signal.convolve2d", (IMAGE, IMAGE), {"boundary": "mirror"}), "use one of fill"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_its_cause(server, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call.run(server.client)
