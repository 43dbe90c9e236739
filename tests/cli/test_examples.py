"""The scripts in examples/ run as a user runs them. The one for Dask is with that adapter's tests."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import skimage.data
import torch
from PIL import Image
from skimage.restoration import richardson_lucy

from benchmarks.resnet import export
from tests.support.docs import ROOT
from tests.support.networks import PHOTOGRAPHS, pretrained_resnet
from tests.support.oracle import assert_close, relative_error


@pytest.fixture
def run(server, tmp_path):
    def run(script, *arguments):
        command, environment = [sys.executable, ROOT / "examples" / script], {"CONVSERVE_ADDRESS": server.address}
        return subprocess.check_output([*command, *arguments], cwd=tmp_path, env=os.environ | environment, text=True)

    return run


@pytest.mark.slow
def test_classify(run, tmp_path):
    export(pretrained_resnet(18), torch.zeros(1, 3, 224, 224), tmp_path / "resnet18.onnx")
    for name in ("chelsea", "coffee"):
        Image.fromarray(getattr(skimage.data, name)()).save(tmp_path / f"{name}.jpg")
    found = re.findall(r"(\w+).jpg: class (\d+)", run("classify.py", "resnet18.onnx", "chelsea.jpg", "coffee.jpg"))
    assert [int(number) in PHOTOGRAPHS[name] for name, number in found] == [True, True]


@pytest.mark.slow
def test_segment_finds_a_cat_on_the_left_and_a_cup_on_the_right(run, tmp_path):
    Image.fromarray(np.hstack([skimage.data.chelsea(), skimage.data.coffee()[50:350]])).save(tmp_path / "both.jpg")
    printed = run("segment.py", "both.jpg", "regions.png")
    columns = {int(number): int(column) for number, column in re.findall(r"class (\d+):.* column (\d+)", printed)}
    cats, cups = ([columns[each] for each in PHOTOGRAPHS[name] & columns.keys()] for name in ("chelsea", "coffee"))
    assert max(cats) < 451 < min(cups)
    assert Image.open(tmp_path / "regions.png").size == (1051, 300)


def test_deconvolve(run, tmp_path):
    rng = np.random.default_rng(0)
    beads, psf = (rng.random((12, 20, 18)) < 0.01) * 1.0, rng.random((3, 5, 5)) ** 4
    blurred = scipy.signal.convolve(beads, psf := psf / psf.sum(), "same", "direct")
    np.save(tmp_path / "blurred", blurred)
    np.save(tmp_path / "psf", psf)
    run("deconvolve.py", "blurred.npy", "psf.npy", "sharp.npy")
    assert_close(sharp := np.load(tmp_path / "sharp.npy"), richardson_lucy(blurred, psf, 50, clip=False), "float32")
    assert relative_error(sharp, beads) < relative_error(blurred, beads) / 2


def test_batch_job(run, tmp_path):
    (tmp_path / "images").mkdir()
    images = {"camera.npy": skimage.data.camera()[:90, :70], "coins.npy": skimage.data.coins()[:50]}
    for name, image in images.items():
        np.save(tmp_path / "images" / name, image)
    run("batch_job.py", "fetch", run("batch_job.py", "submit", "images").strip(), "edges")
    for name, image in images.items():
        expected = np.hypot(*(scipy.ndimage.sobel(image.astype("f8"), axis, mode="constant") for axis in (0, 1)))
        assert_close(np.load(tmp_path / "edges" / name), expected, "float32")
