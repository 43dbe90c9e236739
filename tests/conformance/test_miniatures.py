"""The miniatures of deployed networks against PyTorch in float64: by both exporters, with fixed and free sizes."""

import copy

import numpy as np
import pytest
import torch

from convserve.client import InvalidArgumentError
from tests.support.miniatures import RECIPES, build, export, free_axes
from tests.support.oracle import relative_error

pytestmark = [pytest.mark.conformance, pytest.mark.filterwarnings("ignore")]

WITH_ATTENTION = "vae_decoder"
QUICK = ("yolov8", "resnet_uint8", "deeplabv3_labels")
# Fixed exports with a number in them that follows from the spatial size. All others take any size.
BAKED = ("deeplabv3", "deeplabv3_labels", "fpn", "shufflenet_v2", "yolov8", "wav2vec2_encoder")
CASES = [
    pytest.param(name, dynamo, free, marks=[] if name in QUICK and free and not dynamo else [pytest.mark.slow])
    for name in RECIPES
    if name != WITH_ATTENTION
    for dynamo in (False, True)
    for free in (False, True)
]


class Float64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*arguments, **keywords or {})


def sample(like, shape):
    rng = np.random.default_rng(0)
    return rng.integers(256, size=shape, dtype="u1") if like.dtype is torch.uint8 else rng.standard_normal(shape, "f4")


def assert_like_pytorch(results, net, x, allowed):
    with torch.no_grad(), Float64():
        expected = copy.deepcopy(net).double()(torch.from_numpy(x if x.dtype == "u1" else x.astype("f8")))
    for got, want in zip(*(each if isinstance(each, tuple) else (each,) for each in (results, expected)), strict=True):
        assert got.shape == want.shape
        if want.is_floating_point():
            assert relative_error(got, want.numpy()) < allowed
        else:
            # Where two classes tie to within rounding, either is right.
            assert got.dtype == np.int64
            assert (got != want.numpy()).mean() < allowed


@pytest.mark.parametrize(("name", "dynamo", "free"), CASES)
def test_miniature(any_client, load, name, dynamo, free):
    net, x = build(name)
    axes = free_axes(name, x.ndim)
    model = export(net, x, dynamo, axes if free else ())
    program = load(any_client, model, tuning="off")
    axes = [0] if name in BAKED and not free else axes
    assert program.info.inputs["x"] == tuple(-1 if axis in axes else size for axis, size in enumerate(x.shape))
    other = [size + (2, 16, 16, 32, 16)[axis] * (axis in axes) for axis, size in enumerate(x.shape)]
    for shape in (x.shape, other):
        assert_like_pytorch(program(sample(x, shape)), net, sample(x, shape), 1e-4)
    if free and not dynamo:
        halves = sample(x, x.shape).astype("u1" if x.dtype is torch.uint8 else "f2")
        assert_like_pytorch(load(any_client, model, dtype="float16", tuning="off")(halves), net, halves, 1e-2)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_is_refused_by_name(any_client, load, dynamo):
    with pytest.raises(InvalidArgumentError, match=r"cannot run: attention, [^;]* first at node '[^;]*$"):
        load(any_client, export(*build(WITH_ATTENTION), dynamo))
