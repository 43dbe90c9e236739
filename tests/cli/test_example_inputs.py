"""The examples take the integer data that cameras and microscopes give."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import scipy.signal
from PIL import Image
from skimage.restoration import richardson_lucy

from tests.support.docs import ROOT
from tests.support.oracle import assert_close


def test_deconvolve_takes_a_psf_in_counts(server, tmp_path):
    rng = np.random.default_rng(0)
    counts = (rng.random((3, 3, 5)) ** 4 * 60000).astype(np.uint16)
    psf = counts / counts.sum()
    blurred = scipy.signal.convolve((rng.random((6, 8, 9)) < 0.05) * 50000.0, psf, "same", "direct").astype(np.uint16)
    np.save(tmp_path / "blurred", blurred)
    np.save(tmp_path / "psf", counts)
    command = [sys.executable, ROOT / "examples/deconvolve.py", "blurred.npy", "psf.npy", "sharp.npy", "--iterations=9"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CONVSERVE_ADDRESS": server.address}, check=True)
    assert_close(np.load(tmp_path / "sharp.npy"), richardson_lucy(blurred.astype("f8"), psf, 9, clip=False), "float32")


def test_deconvolve_refuses_an_empty_psf():
    with pytest.raises(SystemExit, match="must have a positive sum"):
        runpy.run_path(ROOT / "examples/deconvolve.py")["one_iteration"](np.zeros((3, 3, 3), np.uint16), 1)


def test_classify_scales_16_bit_pixels(tmp_path):
    prepared = runpy.run_path(ROOT / "examples/classify.py")["prepared"]
    pixels = np.random.default_rng(0).integers(256, size=(30, 40), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "8.png")
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "16.png")
    Image.fromarray(pixels.astype(np.float32)).save(tmp_path / "32.tif")
    np.testing.assert_array_equal(prepared(tmp_path / "16.png"), prepared(tmp_path / "8.png"))
    with pytest.raises(SystemExit, match="32-bit pixels"):
        prepared(tmp_path / "32.tif")
