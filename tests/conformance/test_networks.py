"""Whole networks, exported to ONNX, against PyTorch: through the SDK and through tritonclient."""

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from huggingface_hub.errors import LocalEntryNotFoundError
from tritonclient.utils import np_to_triton_dtype

from benchmarks.mobilenet import mobilenet_v2
from benchmarks.resnet import ResNet, export, randomised
from tests.support.networks import PHOTOGRAPHS, UNet, photographs, pretrained_resnet
from tests.support.oracle import relative_error

pytestmark = [pytest.mark.conformance, pytest.mark.slow]

# Fifty layers each round their result.
ALLOWED = {"float32": 1e-4, "float16": 1e-2}


def both_ways(server, program, x):
    source = triton.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
    with triton.InferenceServerClient(server.address) as client:
        return program(x), client.infer(program.name, [source]).as_numpy("y")


def reference(model, x, dtype="float64"):
    return model.to(getattr(torch, dtype))(torch.from_numpy(x.astype(dtype))).numpy()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("depth", [18, 50])
def test_pretrained_resnet_gives_pytorchs_logits_and_classes(server, any_client, load, tmp_path, depth, dtype):
    try:
        model, x = pretrained_resnet(depth), photographs()
    except LocalEntryNotFoundError:
        pytest.skip("its weights cannot be downloaded")
    # One exporter for each, and one file that keeps its batch normalisations.
    path = export(model, torch.from_numpy(x[:1]), tmp_path / "net.onnx", dynamo=depth == 18, folds=depth == 18)
    program, expected = load(any_client, path, dtype=dtype, tuning="wait"), reference(model, x)
    for logits in both_ways(server, program, x.astype(dtype)):
        print(f"ResNet-{depth} in {dtype}: error {relative_error(logits, expected):.1e}")
        assert relative_error(logits, expected) <= ALLOWED[dtype]
        for ours, theirs, classes in zip(logits, expected, PHOTOGRAPHS.values(), strict=True):
            top, their_top = np.argsort(-ours)[:5], np.argsort(-theirs)[:5]
            assert classes is None or top[0] in classes
            # In float16, two logits that are nearly equal may change places.
            np.testing.assert_allclose(theirs[top], theirs[their_top], rtol=0, atol=0.02 * (dtype == "float16"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["unet", "mobilenet", "resnet50"])
def test_network_with_random_weights_at_another_size(server, any_client, load, tmp_path, name, dtype):
    torch.manual_seed(0)
    make = {"unet": UNet, "mobilenet": mobilenet_v2, "resnet50": lambda: ResNet(50)}[name]
    model = randomised(make(), sample := torch.from_numpy(photographs((128, 128))))
    path = export(model, sample[:1], tmp_path / "net.onnx", dynamo=dtype == "float32" and name != "resnet50")
    program, x = load(any_client, path, dtype=dtype), photographs((96, 160))[:3]
    expected, theirs = reference(model, x), reference(model, x, dtype)
    # An untrained network magnifies each rounding, in PyTorch too.
    allowed = max(ALLOWED[dtype], 1.5 * relative_error(theirs, expected))
    # The samples must differ, or the input would hardly matter.
    assert relative_error(expected[0], expected[1]) > 5 * allowed
    for y in both_ways(server, program, x.astype(dtype)):
        print(f"{name} in {dtype}: error {relative_error(y, expected):.1e}, of {allowed:.1e} allowed")
        assert relative_error(y, expected) <= allowed
