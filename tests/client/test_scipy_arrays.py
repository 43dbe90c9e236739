"""SciPy's functions on Dask arrays, and on arrays on a GPU."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

from convserve.client import embedded
from convserve.client.scipy import ndimage
from tests.client.test_dask import in_random_chunks
from tests.support.scipy_cases import NDIMAGE_MODES, Call, assert_same, ndimage_call, signal_call

SEEDS = [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 144))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [ndimage_call, signal_call])
def test_tiled_equals_scipy(server, make, seed):
    call = make(seed)
    result = call.run(server.client, in_random_chunks(call.arguments[0], np.random.default_rng(seed)))
    assert isinstance(result, da.Array)
    call.check(computed := result.compute(scheduler="threads"))
    assert (result.shape, result.dtype) == (computed.shape, computed.dtype)


@pytest.mark.parametrize("mode", NDIMAGE_MODES[:5])
def test_every_mode_in_tiles_smaller_than_the_filter(server, mode):
    rng = np.random.default_rng(0)
    volume = da.from_array(rng.integers(0, 4096, (4, 9, 10), "u2"), (2, 3, 4))
    call = Call("ndimage.convolve", (volume.compute(), rng.integers(0, 3, (6, 8, 3))), {"mode": mode, "cval": 5})
    result = call.run(server.client, volume)
    assert result.chunks == volume.chunks
    call.check(result.compute(scheduler="sync"))


@pytest.mark.slow
def test_on_a_cluster(server):
    import distributed

    volume = np.random.default_rng(0).random((16, 20, 20), "f4")
    with distributed.Client(n_workers=2, host="127.0.0.1", dashboard_address=None):
        result = ndimage.gaussian_filter(da.from_array(volume, 8), 1.5, client=server.client).compute()
    assert_same(result, scipy.ndimage.gaussian_filter(volume, 1.5))


@pytest.fixture(scope="module")
def in_process(gpu, engine, tmp_path_factory):
    with embedded(engine=engine, state_dir=tmp_path_factory.mktemp("state"), tuning_seconds=0.3) as client:
        yield client


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [ndimage_call, signal_call])
def test_array_on_a_gpu_gives_one_of_its_library(gpu, in_process, make, seed):
    call = make(seed)
    call.check(gpu.get(call.run(in_process, gpu.put(call.arguments[0]))))
