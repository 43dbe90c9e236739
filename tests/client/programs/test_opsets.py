"""Operators whose form differs between opsets, as constants and as nodes."""

import io

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

from convserve.client.onnx.constant_folding import ConstantFolder
from convserve.client.onnx.model import needed_nodes
from tests.support.oracle import relative_error

A = np.arange(6, dtype="f4").reshape(1, 2, 1, 3, 1)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (7, "y = Squeeze<axes = [0]>(a)", A[0]),
        (9, "y = Squeeze<axes = [4, 0]>(a)", A[0, ..., 0]),
        (11, "y = Squeeze<axes = [-1, -3]>(a)", A[:, :, 0, :, 0]),
        (12, "y = Squeeze(a)", A.reshape(2, 3)),
        (13, "y = Squeeze(a, zero)", A[0]),
        (7, "y = Unsqueeze<axes = [2]>(a)", A[:, :, None]),
        (9, "y = Unsqueeze<axes = [4, 0]>(a)", A[None, :, :, :, None]),
        (12, "y = Unsqueeze<axes = [-3, -1]>(a)", A[..., None, :, None]),
        (13, "y = Unsqueeze(a, zero)", A[None]),
        (7, "y = Slice<starts = [0, 1], ends = [1, 9]>(a)", A[:1, 1:]),
        (9, "y = Slice<axes = [3, 1], starts = [-2, 0], ends = [9, -1]>(a)", A[:, :-1, :, -2:]),
        (10, "y = Slice(a, zero, one, one)", A[:, :1]),
        (11, "y = ai.onnx.Unsqueeze<axes = [0]>(a)", A[None]),
    ],
    ids=lambda each: each if isinstance(each, str | int) else "",
)
def test_constant_is_folded_as_its_opset_defines(opset, body, expected):
    given = "float[1,2,1,3,1] a = {0, 1, 2, 3, 4, 5}, int64[1] zero = {0}, int64[1] one = {1}"
    model = onnx.parser.parse_model(f'<opset_import: ["" : {opset}]> net () => (float[] y) <{given}> {{ {body} }}')
    constants, (node,) = ConstantFolder(opset), needed_nodes(model.graph)
    constants.add_initializers(model.graph.initializer)
    assert constants.fold(node)
    np.testing.assert_array_equal(constants["y"], expected, strict=True)


class Classifier(nn.Module):
    """It has each operator whose attributes became inputs, or whose meaning changed."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(8, 5)
        self.shift = nn.Parameter(torch.randn(1, 6, 1))
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.norm(self.conv(x)) + self.shift.squeeze(0)[1:5].unsqueeze(2)
        x = nn.functional.avg_pool2d(nn.functional.max_pool2d(x.clamp(-0.5, 2), 3, 2, 1), 2, 1)
        pooled = nn.functional.adaptive_avg_pool2d(x, 1)
        return self.head(torch.cat([pooled.view(pooled.size(0), -1), x.mean((2, 3))], 1)).softmax(1)


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 13, 14, 18, 20])
@pytest.mark.filterwarnings("ignore")
def test_export_is_right_in_every_opset(server, load, opset):
    torch.manual_seed(0)
    model, x, file = Classifier().eval().requires_grad_(False), torch.randn(3, 3, 12, 9), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
    torch.onnx.export(model, (torch.zeros(2, 3, 10, 10),), file, dynamo=False, opset_version=opset, **options)
    y = load(server.client, file.getvalue(), tuning="off")(x.numpy())
    assert relative_error(y, model.double()(x.double()).numpy()) < 1e-5
