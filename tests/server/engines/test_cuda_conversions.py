"""Padding modes and camera data by the GPU's copy kernels, which are compiled for the CPU."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from convserve.client import embedded
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cuda import copies, kernels
from tests.conformance import test_conversions as conformance
from tests.support.lowered import EmulatedModule
from tests.support.oracle import OPS, Case

pytestmark = pytest.mark.slow


@pytest.fixture
def client(monkeypatch, tmp_path):
    launched = []

    def launcher(variant, name, blocks, arguments, overlaps):
        module = EmulatedModule(kernels.source_of(variant))
        launch = module.launcher(ctypes.byref(arguments), name, min(blocks, 2), kernels.THREADS, 0)
        return lambda: launched.append(launch())

    monkeypatch.setattr(CpuDevice, "copier", lambda self, copy: copies.copier(SimpleNamespace(launcher=launcher), copy))
    with embedded(engine="cpu", state_dir=tmp_path, tuning_seconds=0.05) as client:
        yield client
    assert launched


@pytest.mark.parametrize("mode", conformance.MODES)
@pytest.mark.parametrize(
    "case",
    [
        {
            "x": (2, 8, 3, 9),
            "w": (8, 8, 3, 3),
            "dtype": "float16",
            "padding": ((5, 2), (8, 1)),
            "layout": "channels_last",
        },
        {"x": (1, 2, 4, 3, 12), "w": (2, 2, 2, 3, 3), "padding": 4, "stride": 2, "relu": True},
        {"x": (2, 1, 20), "w": (2, 1, 5), "dtype": "complex64", "padding": 9},
    ],
)
def test_padding_mode(client, case, mode):
    for op in OPS:
        Case(**case, bias=True, padding_mode=mode).check(client, op)


@pytest.mark.parametrize("dtype", conformance.CAMERA)
def test_camera_data(client, dtype):
    case = Case((1, 2, 6, 16), (2, 2, 3, 3), "float64", padding=((1, 1), (2, 0)), padding_mode="replicate")
    _, w, dy = case.operands()
    x = conformance.camera_data(case.x, dtype)
    expected = case.expected("forward", x, w, dy).astype(np.int64).astype(dtype)
    np.testing.assert_array_equal(case.call(client, "forward", x, w, dy, out_dtype=dtype), expected, strict=True)
    flat = client.forward(np.full((1, 1, 33), 7, dtype), np.full((1, 1, 10), 0.1 - 1e-12), out_dtype=dtype)
    assert (flat == 7).all()
