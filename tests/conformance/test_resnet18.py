"""Every convolution of a pretrained network, on that network's own activations."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.support.oracle import OPS, Case

pytestmark = [pytest.mark.conformance, pytest.mark.slow]


@pytest.fixture(scope="module")
def layers():
    """(x, w, dy, stride) of each convolution, from one training step."""
    weights, recorded = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), []

    def conv_norm(x, conv, norm, stride):
        w = weights[f"{conv}.weight"]
        y = F.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        y.retain_grad()
        recorded.append((x, w, y, stride))
        return F.batch_norm(
            y, *(weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        )

    # Noise at every scale, as a photograph has.
    torch.manual_seed(0)
    octaves = (F.interpolate(torch.randn(4, 3, size, size), 224, mode="bicubic") for size in (4, 8, 16, 32, 64, 128))
    x = F.max_pool2d(conv_norm((sum(octaves) / 2).requires_grad_(), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage in range(1, 5):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = conv_norm(
                conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2", 1
            )
            x = (y + (conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x)).relu()
    logits = F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
    F.cross_entropy(logits, torch.arange(4), reduction="sum").backward()
    return [(x.detach(), w, y.grad, stride) for x, w, y, stride in recorded]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_convolution_agrees_with_pytorch(client, layers, dtype):
    assert len(layers) == 20
    for *tensors, stride in layers:
        x, w, dy = (tensor.numpy().astype(dtype) for tensor in tensors)
        for op in OPS:
            Case(x.shape, w.shape, dtype, stride, w.shape[-1] // 2).check(client, op, (x, w, dy))
