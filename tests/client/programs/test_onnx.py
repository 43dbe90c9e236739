"""Models as PyTorch exports them, and what is refused."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

from benchmarks.resnet import export, randomised
from convserve.client import Graph, InvalidArgumentError
from convserve.client.onnx import read_graph
from convserve.client.onnx.operators import CONVERTERS
from tests.support.oracle import relative_error
from tests.support.random_onnx import run_onnxruntime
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
        reshape(-1, 16),
        reshape(1, -1),
        "m = GlobalMaxPool(x) y = Add(x, m)",
        "c = Conv(x, w) t = Transpose<perm = [0, 2, 3, 1]>(c) d = Div(t, two) y = Sub(d, two)",
        "y = Relu(a) a = Mul(x, b) b = Cosh(column)",
    ],
)
def test_small_models_agree_with_onnx_runtime(server, load, body):
    model, x = model_of(body), np.random.default_rng(0).standard_normal((3, 2, 4, 4), "f4")
    (expected,) = run_onnxruntime(model, x)
    np.testing.assert_allclose(load(server.client, model.SerializeToString())(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            model_of("[first] a = Acos(x) b = Resize(a) c = Mul(b, b) d, e = LSTM(c) f = Cosh(two) y = Acos(d)"),
            r"cannot run: Acos, first at node 'first'; LSTM \(a recurrent layer\), first at node 'd'\. docs",
        ),
        (model_of("y = vendor.Relu(x)"), "cannot run: vendor.Relu, first at node 'y'"),
        (model_of("q = QuantizeLinear(x, two) y = DequantizeLinear(q, two)"), r"QuantizeLinear \(quantisation\)"),
        (model_of("y = NonMaxSuppression(x, x)"), r"NonMaxSuppression \(non-maximum suppression\)"),
        (model_of("y = Loop<body = b () => () {}>(x)"), r"Loop \(control flow\)"),
        (model_of("r = RandomNormal<shape = [1]>() y = Add(x, r)"), "cannot run: RandomNormal"),
        (model_of("a = Relu(y) y = Relu(a)"), "depends on itself"),
        (model_of("[c] y = Conv(x, x)"), r"node 'c' \(Conv\): 'x' must be a constant"),
        (model_of("y = Add(x, two)"), "sizes must be equal, or 1"),
        (model_of("s = Cast<to = 7>(x) y = Reshape(x, s)"), "'s' must be a constant, or computed from shapes"),
        (model_of("y = Squeeze(x)"), "would depend on the call"),
        (model_of("y = Cast<to = 13>(x)"), "its result is UINT64"),
        (model_of("y = MaxPool(x)"), r"\(MaxPool\): it is malformed"),
        (model_of("y, a, b, c, d = BatchNormalization(x, two, two, two, two)", 13), "training mode"),
        (model_of('y = MaxPool<kernel_shape = [3, 3], auto_pad = "VALID", ceil_mode = 1>(x)'), "runtimes disagree"),
        (with_weights_of_no_known_type(), "the model is malformed"),
        (model_of("y = Relu(z)"), "'z' is not defined"),
        (model_of(reshape(0, 7)), "each sample must have 7 elements"),
        (model_of("y = Relu(x)", 6), "opset 6"),
        (b"PK\3\4 a checkpoint", "not an ONNX model"),
        (model_of("y = Relu(x)").SerializeToString()[:-40], "not an ONNX model, or is cut short"),
        ("absent.onnx", "absent.onnx cannot be read: No such file"),
        (nn.ReLU(), "the model is ReLU; convserve.client.torch.load takes a module"),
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


def test_manual_lists_every_operator_and_method_and_no_other():
    page = (Path(__file__).parents[3] / "docs/operators.md").read_text()
    onnx_rows, graph_rows = (re.findall(r"^\|.*", part, re.MULTILINE)[2:] for part in page.split("\n## ")[1:3])
    assert {name for row in onnx_rows for name in row.split(" | ")[1].split(", ")} == set(CONVERTERS)
    listed = {name for row in graph_rows for name in re.findall(r"`(\w+)[(`]", row.split(" | ")[0])}
    assert listed == {name for name in dir(Graph) if not name.startswith("_")}
