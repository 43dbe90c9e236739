"""Models as PyTorch exports them, and what is refused."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from benchmarks.resnet import export, randomised
from convserve.client import InvalidArgumentError
from convserve.client.onnx import read_graph
from tests.support.oracle import relative_error
from tests.support.servers import run_command


class Odd(nn.Module):
    """What must be folded, and what must not be."""

    def __init__(self):
        super().__init__()
        self.first, self.conv, self.shared = nn.BatchNorm2d(3), nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)
        self.up, self.after_up = nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(4)
        self.dense, self.last, self.head = nn.Linear(8, 7, bias=False), nn.BatchNorm1d(7), nn.Linear(7, 5)

    def forward(self, x):
        x = self.conv(self.first(x))
        x = nn.functional.avg_pool2d(self.after_up(self.up(self.shared(x) + x)), 3, 2, 1, ceil_mode=True)
        x = torch.cat([x.mean((2, 3)), x.amax((2, 3), keepdim=True).view(x.size(0), -1)], 1)
        return self.head(self.last(self.dense(x).clamp(min=-0.5))).softmax(-1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore")
def test_export_runs_at_other_sizes(client, load, tmp_path, dynamo, dynamic):
    torch.manual_seed(0)
    model, x = randomised(Odd(), torch.randn(8, 3, 8, 8)), torch.randn(3, 3, 9, 12)
    axes = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    options = {"dynamo": dynamo, "do_constant_folding": False, "input_names": ["x"], **(axes if dynamic else {})}
    torch.onnx.export(model, (torch.randn(2, 3, 8, 8),), tmp_path / "odd.onnx", **options)
    assert relative_error(load(client, tmp_path / "odd.onnx")(x.numpy()), model.double()(x.double()).numpy()) < 1e-5


def model_of(body, opset=18, shape="N,2,4,4"):
    constants = "float[2] two = {0.5, 2}, float[2,1,1] column = {0.5, 2}, float[2,2,1,2] w = {1, 2, 3, 4, 5, 6, 7, 8}"
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "vendor" : 1]>'
    return onnx.parser.parse_model(f"{header} net (float[{shape}] x) => (float[] y) <{constants}> {{ {body} }}")


def with_weights_of_no_known_type():
    model = model_of("y = Conv(x, w)")
    model.graph.initializer[2].data_type = 99
    return model


def reshape(*target):
    return f"s = Constant<value_ints = {list(target)}>() y = Reshape(x, s)"


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w) d = Identity(c) e = Add(column, d) y = Dropout(e)",
        "c = Conv(x, w) d = Identity(c) e = Add(d, column) y = Sum(e, c, d)",
        'y = Conv<auto_pad = "SAME_LOWER">(x, w, two)',
        "unused = Tanh(x) y = Relu(x)",
        f"a = Constant<value_ints = [-1]>() b = Constant<value_ints = [{1 - 2**63}]>() z = Constant<value_ints = [0]>()"
        " reversed = Slice(two, a, b, z, a) y = Conv(x, w, reversed)",
        reshape(0, -1),
        reshape(-1, 32),
    ],
)
def test_small_models_agree_with_onnxs_reference(server, load, body):
    model, x = model_of(body), np.random.default_rng(0).standard_normal((3, 2, 4, 4), "f4")
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(load(server.client, model.SerializeToString())(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_of("[gate] a = Tanh(x) [up] b = Resize(a) y = Relu(b)"), r"'gate' \(Tanh\) is not .*'up' \(Resize\)"),
        (model_of("y = vendor.Relu(x)"), r"node 'y' \(vendor.Relu\) is not among"),
        (model_of("[scale] y = Mul(x, column)"), r"node 'scale' \(Mul\) is not among"),
        (model_of("[c] y = Conv(x, x)"), r"node 'c' \(Conv\): 'x' must be a constant"),
        (model_of("y = Add(x, two)"), "only along the channels"),
        (model_of("m = GlobalMaxPool(x) y = Add(x, m)"), "it broadcasts"),
        (model_of("y = ReduceMean<axes = [1]>(x)", 13), "all the spatial ones"),
        (model_of("y = Softmax(x)", 11), "before opset 13"),
        (model_of("y = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(x)", 10), r"\(Pad\) is not among"),
        (model_of("y = Cast<to = 6>(x)"), r"\(Cast\) is not among"),
        (model_of("y = MaxPool(x)"), r"\(MaxPool\): it is malformed"),
        (model_of("y, a, b, c, d = BatchNormalization(x, two, two, two, two)", 13), "training mode"),
        (model_of('y = MaxPool<kernel_shape = [3, 3], auto_pad = "VALID", ceil_mode = 1>(x)'), "runtimes disagree"),
        (with_weights_of_no_known_type(), "the model is malformed"),
        (model_of("y = Relu(z)"), "'z' is not defined"),
        (model_of(reshape(-1, 16)), "only flatten each sample"),
        (model_of(reshape(1, -1)), "only flatten each sample"),
        (model_of("y = Relu(x)", shape="N,C,4,4"), "fixed channels"),
        (model_of("y = Relu(x)", 6), "opset 6"),
        (b"PK\3\4 a checkpoint", "not an ONNX model"),
        (model_of("y = Relu(x)").SerializeToString()[:-40], "not an ONNX model, or is cut short"),
        ("absent.onnx", "absent.onnx cannot be read: No such file"),
        (nn.ReLU(), "the model is ReLU"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusal_names_node_and_operator(model, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read_graph(model, None)


def test_reshape_is_refused_at_a_size_where_it_would_not_flatten(server, load):
    with pytest.raises(InvalidArgumentError, match="each sample must have 32 elements"):
        load(server.client, model_of(reshape(-1, 32)))(np.ones((1, 2, 8, 4), "f4"))


def test_normalisation_with_no_layer_before_it_keeps_channels_apart(server, load):
    model = model_of("y = BatchNormalization<epsilon = 0.0>(x, two, two, two, two)", shape="N,2")
    y = load(server.client, model, precision="direct")(np.float32([[np.inf, 4]]))
    np.testing.assert_allclose(y, [[np.inf, (4 - 2) / 2**0.5 * 2 + 2]], rtol=1e-6)


@pytest.mark.slow
def test_commands(start_server, tmp_path):
    torch.manual_seed(0)
    address, model = ("--address", start_server().address), nn.Conv2d(3, 4, 3).requires_grad_(False)
    path = export(model, x := torch.randn(1, 3, 5, 5), tmp_path / "edges.onnx")
    assert "x ?x3x?x?" in run_command("program", "load", path, "--dtype", "float16", *address).stdout
    (listed,) = json.loads(run_command("program", "list", "--json", *address).stdout)
    assert (listed["name"], listed["version"], listed["dtype"]) == ("edges", 1, "float16")
    np.save(tmp_path / "x.npy", x.half().numpy())
    job = run_command("job", "submit", "program:edges", tmp_path / "x.npy", *address).stdout
    assert run_command("program", "remove", "edges", *address).returncode == 0
    assert run_command("job", "fetch", job, "-o", tmp_path / "out", *address).returncode == 0
    assert relative_error(np.load(tmp_path / "out/x.npy"), model(x).numpy()) < 2e-3
    for command in (("program", "remove", "edges"), ("job", "submit", "program:edges", tmp_path / "x.npy")):
        failed = run_command(*command, *address)
        assert (failed.returncode, failed.stderr) == (1, "convserve: the server has no program named 'edges'\n")
