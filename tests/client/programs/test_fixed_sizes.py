"""Exports that hold only at one spatial size are refused at others, and the rest stay free."""

import copy
import io
import itertools
import json
import logging

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
import tritonclient.grpc as triton
from onnx.reference import ReferenceEvaluator
from torch import nn
from tritonclient.utils import InferenceServerException

from convserve.client import Graph, InvalidArgumentError
from convserve.client.onnx import read_graph
from convserve.client.programs.size_checks import encode_with_size_checks
from convserve.core.graph_messages import decode_graph, encode_graph
from convserve.core.graph_rules import check_graph
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ProgramServiceStub
from tests.support.oracle import relative_error
from tests.support.servers import run_command

pytestmark = pytest.mark.filterwarnings("ignore")

WAY_OUT = "was exported for that size.*export the model again at the size that you need"


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class AdaptiveFunction(nn.Module):
    def forward(self, x):
        return F.adaptive_avg_pool2d(x, 4)


class PlainFunctions(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 2, 2)


class OutputSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1)

    def forward(self, x):
        return self.up(self.down(x), output_size=x.shape[2:])


def conv(rank=2):
    return getattr(nn, f"Conv{rank}d")(2, 2, 3, padding=1)


def stack(pool, count, rank=2):
    return [layer for _ in range(count) for layer in (conv(rank), nn.ReLU(), copy.copy(pool))]


def same_padded(x, layer):
    """As timm and efficientnet_pytorch imitate TensorFlow, for 3 taps and a stride of 2."""
    total = 1 + int(x.shape[2]) % 2
    return layer(F.pad(x, [total // 2, total - total // 2] * 2))


def u_net(x, down, up):
    return torch.cat([x, up(down(F.max_pool2d(x, 2)))], 1)


# The options of an export, from the TorchScript exporter in two opsets and from the default one.
OLD, SCRIPT, DEFAULT = {"dynamo": False, "opset_version": 9}, {"dynamo": False}, {"dynamo": True}
ALL = (OLD, SCRIPT, DEFAULT)

# The layers, the spatial size of the export, and the exports that can be read.
FIXED = {
    "average": ([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, 3)], (8, 8), ALL),
    "max": ([nn.AdaptiveMaxPool2d((2, 3))], (8, 6), ALL),
    "max to one pixel": ([nn.AdaptiveMaxPool2d(1)], (8, 8), (OLD, SCRIPT)),
    "window of one pixel": ([nn.AdaptiveAvgPool2d(8)], (8, 8), ALL),
    "max window of one pixel": ([nn.AdaptiveMaxPool2d(8), conv()], (8, 8), (OLD, SCRIPT)),
    "one axis": ([nn.AdaptiveAvgPool2d((None, 1))], (8, 8), (SCRIPT,)),
    "like the layers before it": ([*stack(nn.MaxPool2d(2), 1), nn.AdaptiveMaxPool2d(2), conv()], (8, 8), ALL[1:]),
    "function": ([AdaptiveFunction(), conv()], (8, 8), ALL),
    "area": ([Apply(lambda x: F.interpolate(x, (4, 4), mode="area")), conv()], (8, 8), ALL),
    "window from the shape": ([Apply(lambda x: F.avg_pool2d(x, x.shape[2:]))], (8, 8), ALL),
    "1-D average": ([nn.AdaptiveAvgPool1d(3)], (12,), (OLD, SCRIPT)),
    "1-D max": ([nn.AdaptiveMaxPool1d(3)], (12,), (OLD, SCRIPT)),
    "3-D average": ([nn.AdaptiveAvgPool3d(2)], (4, 6, 8), (OLD, SCRIPT)),
    "3-D max": ([nn.AdaptiveMaxPool3d(2)], (4, 6, 8), ALL),
    "ceil_mode as pads": ([nn.MaxPool2d(3, 2, ceil_mode=True)], (8, 8), (OLD,)),
    "uneven SAME": ([Apply(same_padded, nn.Conv2d(2, 2, 3, 2))], (8, 8), (DEFAULT,)),
    "even SAME": ([Apply(same_padded, nn.Conv2d(2, 2, 3, 2))], (9, 9), (DEFAULT,)),
    "padding of nothing": ([Apply(lambda x: F.pad(x, [-int(x.shape[2]) % 4] * 4)), conv()], (8, 8), (OLD, SCRIPT)),
    "output_size": ([OutputSize()], (8, 8), (DEFAULT,)),
}
FREE = {
    "VGG": (stack(nn.MaxPool2d(2), 3), (8, 8), ALL),
    "averages": (stack(nn.AvgPool2d(2), 2), (8, 8), ALL),
    "lone pooling": ([nn.MaxPool2d(4)], (8, 8), (SCRIPT,)),
    "functions": ([PlainFunctions(), Apply(lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2))], (16, 16), ALL),
    "ResNet": ([nn.Conv2d(2, 2, 7, 2, 3), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)], (9, 9), ALL),
    "U-Net": ([Apply(u_net, conv(), nn.ConvTranspose2d(2, 2, 2, 2))], (8, 8), ALL),
    "decoder": ([nn.ConvTranspose2d(2, 2, 3, 2, 1, 1), nn.Conv2d(2, 2, 4, padding="same")], (8, 8), (SCRIPT,)),
    "ceil_mode": ([nn.MaxPool2d(2, ceil_mode=True)], (8, 8), (SCRIPT,)),
    "ceil_mode as pads that hold at any size": ([nn.MaxPool2d(3, 2, ceil_mode=True)], (9, 9), (OLD,)),
    "ResNet-D": ([nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)], (8, 8), (OLD,)),
    "1-D": (stack(nn.MaxPool1d(4), 2, 1), (32,), ALL),
    "3-D": (stack(nn.MaxPool3d((1, 2, 2)), 2, 3), (2, 8, 8), (OLD, SCRIPT)),
}


def exports(cases):
    return [
        pytest.param(name, options, id=f"{name}-{ALL.index(options)}", marks=[pytest.mark.slow] * options["dynamo"])
        for name, (_, _, chosen) in cases.items()
        for options in chosen
    ]


def export(layers, size, options):
    model = nn.Sequential(conv(len(size)), *copy.deepcopy(layers)).eval().requires_grad_(False)
    file, x = None if options["dynamo"] else io.BytesIO(), torch.zeros(1, 2, *size)
    try:
        program = torch.onnx.export(model, (x,), file, input_names=["x"], output_names=["y"], verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        if "No ONNX function found for <OpOverload(op='aten.adaptive_max_pool" in str(error):
            pytest.skip("this release of PyTorch's default exporter has no adaptive max pooling")
        raise
    exported = program.model_proto if file is None else onnx.load_from_string(file.getvalue())
    return model.double(), exported


def sample(size):
    return np.random.default_rng(0).standard_normal((3, 2, *size), "f4")


def assert_like_pytorch(program, model, size):
    y, expected = program(sample(size)), model(torch.from_numpy(sample(size)).double()).numpy()
    assert y.shape == expected.shape
    assert relative_error(y, expected) < 1e-5


@pytest.mark.parametrize(("name", "options"), exports(FIXED))
def test_size_dependent_export_takes_only_its_size(server, load, name, options):
    layers, size, _ = FIXED[name]
    model, exported = export(layers, size, options)
    program = load(server.client, exported, tuning="off")
    assert program.info.inputs == {"x": (-1, 2, *size)}
    assert_like_pytorch(program, model, size)
    with pytest.raises(InvalidArgumentError, match=WAY_OUT):
        program(sample((*size[:-1], size[-1] + 1)))


@pytest.mark.parametrize(("name", "options"), exports(FREE))
def test_other_exports_stay_free(server, load, name, options):
    layers, size, _ = FREE[name]
    model, exported = export(layers, size, options)
    program = load(server.client, exported, tuning="off")
    assert program.info.inputs == {"x": (-1, 2, *[-1] * len(size))}
    assert_like_pytorch(program, model, [2 * each + 2 for each in size])


@pytest.mark.slow
def test_adaptive_pooling_with_dynamic_axes(server, load):
    """The default exporter writes a fixed window all the same."""
    options = {**DEFAULT, "dynamic_shapes": [{3: torch.export.Dim.AUTO}]}
    with pytest.raises(InvalidArgumentError, match=r"adaptive pooling.*export it with fixed spatial sizes"):
        read_graph(export([nn.AdaptiveAvgPool2d(2)], (8, 8), options)[1], None)
    model, exported = export([nn.AdaptiveAvgPool2d((2, None))], (8, 8), options)
    program = load(server.client, exported, tuning="off")
    assert program.info.inputs == {"x": (-1, 2, 8, -1)}
    assert_like_pytorch(program, model, (8, 13))


def model_of(body, inputs="float[1,2,8,8] x", producer=""):
    w = f"float[2,2,3,3] w = {{{', '.join(map(str, range(36)))}}}"
    header = f'<ir_version: 8, producer_name: "{producer}", opset_import: ["" : 13]>'
    return onnx.parser.parse_model(f"{header} net ({inputs}) => (float[] y) <{w}> {{ {body} }}")


def pool(window):
    return f"MaxPool<kernel_shape = [{window}, {window}], strides = [{window}, {window}]>"


def sizes_of(model):
    return [each.shape[2:] for each in read_graph(model, None)._finished()[0].inputs]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (model_of(f"y = {pool(4)}(x)"), [(8, 8)]),
        (model_of(f"y = {pool(3)}(x)"), [(-1, -1)]),
        (model_of(f"y = {pool(4)}(x)", "float[1,2,H,W] x"), [(-1, -1)]),
        (model_of("y = MaxPool<kernel_shape = [8, 1]>(x)", "float[1,2,8,W] x"), [(8, -1)]),
        (model_of(f"a = {pool(2)}(x) y = {pool(2)}(a)"), [(-1, -1)]),
        (model_of(f"a = {pool(2)}(x) b = {pool(2)}(a) y = Flatten(b)"), [(8, 8)]),
        (model_of(f"a = {pool(4)}(x) y = Add(a, z)", "float[1,2,8,8] x, float[1,2,2,2] z"), [(8, 8), (-1, -1)]),
        (model_of("y = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(x, w)"), [(8, 8)]),
        (model_of("y = Conv<strides = [2, 2], pads = [0, 0, 2, 2]>(x, w)"), [(-1, -1)]),
        (model_of("y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)", "float[1,2,9,9] x"), [(-1, -1)]),
        (model_of("y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)", "float[1,2,9,9] x", "tf2onnx"), [(9, 9)]),
    ],
)
def test_files_of_other_origin(model, expected):
    assert sizes_of(model) == expected


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
        'y = Conv<auto_pad = "SAME_LOWER">(x, w)',
        'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
        'y = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [2, 2], strides = [2, 2]>(x)',
    ],
)
def test_padding_rule_follows_the_size(server, load, body):
    model, x = model_of(body), sample((11, 6))
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert relative_error(load(server.client, model, tuning="off")(x), expected) < 1e-5


def test_server_shows_the_size_and_refuses_others_itself(server, load):
    name = load(server.client, model_of(f"[head] y = {pool(4)}(x)"), tuning="off").name
    (info,) = [each for each in server.client.programs() if each.name == name]
    assert (info.inputs, info.outputs) == ({"x": (-1, 2, 8, 8)}, {"y": (-1, 2, 2, 2)})
    with triton.InferenceServerClient(server.address) as client:
        metadata, config = client.get_model_metadata(name), client.get_model_config(name).config
        assert [metadata.inputs[0].shape, config.input[0].dims] == [[-1, 2, 8, 8]] * 2
        x = triton.InferInput("x", [3, 2, 9, 8], "FP32").set_data_from_numpy(sample((9, 8)))
        with pytest.raises(InferenceServerException, match=rf"takes \?x2x8x8: the window of node 'head' {WAY_OUT}"):
            client.infer(name, [x])
    job = server.client.submit(server.client.program(name), [sample((8, 8)), sample((9, 8))])
    right, refused = job.results(errors="return")
    job.delete()
    np.testing.assert_array_equal(right, F.max_pool2d(torch.from_numpy(sample((8, 8))), 4))
    assert "was exported for that size" in str(refused)


@pytest.mark.parametrize("size", [(5,), (1, 4), (4, -1), (3, 2, 4)])
def test_server_that_predates_fixed_sizes_refuses_others_too(server, channel_for, size):
    graph = Graph()
    graph.output("y", graph.relu(graph.input("x", 2, len(size))))
    graph._fix_shape("x", (-1, 2, *size), "a test")
    message = encode_with_size_checks(finished := graph._finished()[0])
    assert encode_graph(decode_graph(message)) == encode_graph(finished)

    # What such a server sees of the message.
    message.ClearField("fallback_nodes")
    for field in ("fixed_size", "fixed_by"):
        message.inputs[0].ClearField(field)
    request = pb.PutProgramRequest(name=(name := "old" + "_".join(map(str, size))), graph=message)
    ProgramServiceStub(channel_for(server)).PutProgram(iter([pb.ProgramFrame(number=1, request=request)]))
    program = server.client.program(name)
    for called in itertools.product(range(1, 7), repeat=len(size)):
        if all(wanted in (-1, given) for wanted, given in zip(size, called, strict=True)):
            np.testing.assert_array_equal(program(sample(called)), np.maximum(sample(called), 0))
        else:
            with pytest.raises(InvalidArgumentError, match="resize it, or export the model at its size"):
                program(sample(called))
    server.client.remove_program(name)


@pytest.mark.parametrize(
    ("fields", "fallback_nodes", "message"),
    [
        ({"fixed_size": [4]}, 0, "for each of its 2 spatial axes"),
        ({"fixed_size": [4, 0]}, 0, "give a positive size"),
        ({"fixed_size": [4, 4], "fixed_by": "\x1b[2J"}, 0, "bytes of text"),
        ({}, 1, "fallback_nodes is 1, of only 0 nodes"),
    ],
)
def test_bad_fixed_size_is_refused(fields, fallback_nodes, message):
    inputs, outputs = [{"name": "x", "channels": 2, "spatial_axes": 2, **fields}], [{"name": "y", "source": "x"}]
    graph = pb.Graph(dtype=pb.DTYPE_FLOAT32, inputs=inputs, outputs=outputs, fallback_nodes=fallback_nodes)
    with pytest.raises(InvalidArgumentError, match=message):
        check_graph(decode_graph(graph))


def two_files_of_one_name(folder):
    for name, window in (("a", 4), ("b", 3)):
        (folder / name).mkdir()
        onnx.save(model_of(f"y = {pool(window)}(x)"), folder / name / f"{folder.name}.onnx")
    return sorted(folder.glob("?/*.onnx"))


def test_sdk_warns_when_a_files_name_replaces_another_program(server, tmp_path, caplog):
    first, second = two_files_of_one_name(tmp_path)
    with caplog.at_level(logging.WARNING, "convserve"):
        for path in (first, first, second):
            name = server.client.load_onnx(path).name
        server.client.load_onnx(first, name=name)
    server.client.remove_program(name)
    (notice,) = caplog.messages
    assert notice.startswith(f"{second}: this replaced version 1 of program {name!r}")


@pytest.mark.slow
def test_load_command_shows_the_size_and_says_what_it_replaces(server, tmp_path):
    (first, second), address = two_files_of_one_name(tmp_path), ("--address", server.address)
    for _ in range(2):
        loaded = run_command("program", "load", first, *address)
        assert ("x ?x2x8x8" in loaded.stdout, loaded.stderr) == (True, "")
    replacing = run_command("program", "load", second, "--json", *address)
    server.client.remove_program(first.stem)
    assert json.loads(replacing.stdout)["version"] == 2
    (notice,) = replacing.stderr.splitlines()
    assert notice.startswith(f"convserve: this replaced version 1 of program {first.stem!r}")
