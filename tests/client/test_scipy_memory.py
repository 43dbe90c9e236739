"""The resident tensors that SciPy's functions keep between their passes."""

import gc
import time

import numpy as np
import pytest
import scipy.ndimage

from convserve.client import TooLargeError, embedded
from convserve.client.routing.leases import LeaseKeeper
from convserve.client.scipy import ndimage
from tests.support.scipy_cases import assert_same
from tests.support.servers import eventually
from tests.support.transports import TRANSPORTS, connect_by

VOLUME = np.random.default_rng(0).random((32, 32, 64), "f4")


@pytest.fixture(params=[*TRANSPORTS, "embedded"])
def client(request, start_server, engine, tmp_path):
    """Has room for two volumes. The garbage collector is off, since it would hide a tensor that an error holds."""
    settings = {"resident_bytes": 2 * VOLUME.nbytes}
    if request.param == "embedded":
        made = embedded(engine=engine, state_dir=tmp_path / "embedded", tuning_seconds=0.3, **settings)
    else:
        made = connect_by(request.param, start_server(**settings).address)
    with made:
        gc.disable()
        yield made
        gc.enable()


def test_calls_in_a_row_fit_however_late_their_tensors_are_freed(client, monkeypatch):
    free = LeaseKeeper.free
    monkeypatch.setattr(LeaseKeeper, "free", lambda *arguments: (time.sleep(0.03), free(*arguments)))
    for _ in range(6):
        assert_same(ndimage.gaussian_filter(VOLUME, 0.6, client=client), scipy.ndimage.gaussian_filter(VOLUME, 0.6))


def test_a_refused_call_leaves_no_tensor(client):
    with client.put(VOLUME), pytest.raises(TooLargeError, match="resident") as refusal:
        ndimage.gaussian_filter(VOLUME, 0.6, client=client)
    # `refusal` still holds the call's frames, as an interactive interpreter would.
    eventually(lambda: client.info().resident_bytes == 0)
    del refusal
