"""Files as exporters and converters write them, and PyTorch modules loaded in one line."""

import io
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convserve.client import InvalidArgumentError
from convserve.client import torch as remote
from convserve.client.onnx import read_graph
from convserve.core.graph import Operator
from tests.support.miniatures import Fn, build, export
from tests.support.oracle import relative_error
from tests.support.random_onnx import assert_like, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")

BOTH = [False, pytest.param(True, marks=pytest.mark.slow)]


def sample(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def model_of(body, shape="N,3,8,8", outputs="float[] y", opset=13):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> net (float[{shape}] x) => ({outputs}) {{ {body} }}'
    )
    given = {"w": sample(3, 3, 3, 3), "half": sample(4, 3, 3, 3).astype("f2"), "column": sample(3, 1, 1)}
    given |= {"pads": np.array([0, 0, 0, 4, 0, 0, 0, 4]), "doubling": np.float32([1, 1, 2, 2])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in given.items())
    return model


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (model_of("y = ConvTranspose<strides = [2, 2], output_shape = [16, 18]>(x, w)"), (2, 3, 8, 8)),
        (model_of("p = Pad(x, pads) c = Conv(p, w) y = Add(c, column)", "N,3,H,W"), (2, 3, 5, 7)),
        (model_of('y = Conv<strides = [2, 2], auto_pad = "SAME_LOWER">(x, w)'), (1, 3, 10, 7)),
        (model_of('y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'), (1, 3, 10, 7)),
        (model_of("y = Conv(x, w)", outputs="float[] y, float[] y"), (1, 3, 8, 8)),
        (model_of("c = Conv(x, w) m = Mul(c, column) y = Add(m, column)"), (1, 3, 8, 8)),
        (
            model_of("b = Constant<value_ints = [-9]>() a = Constant<value_ints = [-1]>() y = Slice(x, b, b, a, a)"),
            (1, 3, 8, 8),
        ),
        (model_of("y = Softmax(x)", opset=11), (2, 3, 4, 5)),
        (model_of('y = Upsample<mode = "linear">(x, doubling)', opset=9), (2, 3, 4, 5)),
        (model_of("y = Resize(x, doubling)", opset=10), (2, 3, 4, 5)),
        (
            model_of(
                "a = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(a, w) y = Transpose<perm = [0, 2, 3, 1]>(c)", "N,8,8,3"
            ),
            (2, 5, 7, 3),
        ),
    ],
)
def test_agrees_with_onnx_runtime(server, load, model, shape):
    results = load(server.client, model, tuning="off")(sample(*shape))
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.Clear()
    assert_like(results, run_onnxruntime(model, sample(*shape)))


def test_float32_ends_on_a_float16_model_with_unsorted_nodes(server, load):
    model = model_of("c = Conv(a, half) r = Relu(c) a = Cast<to = 10>(x) y = Cast<to = 1>(r)")
    program = load(server.client, model, tuning="off")
    info = program.info
    assert (info.dtype, info.input_dtypes, info.output_dtypes) == ("float16", {"x": "float32"}, {"y": "float32"})
    assert_like(program(sample(1, 3, 8, 8)), run_onnxruntime(model, sample(1, 3, 8, 8)), 3e-3)


def head(function):
    return Fn(lambda m, x: m.last(function(F.adaptive_avg_pool2d(x, 1))), last=nn.Linear(4, 5))


# What follows a convolution, and the shape that the program then takes, if it was exported at 1x4x8x8.
FIXED_EXPORTS = {
    "two squeezes": (head(lambda x: x.squeeze(-1).squeeze(-1)), (-1, 4, -1, -1)),
    "weight norm": (nn.utils.weight_norm(nn.Conv2d(4, 4, 1)), (-1, 4, -1, -1)),
    "group norm": (nn.GroupNorm(2, 4), (-1, 4, -1, -1)),
    "rows": (Fn(lambda m, x: x.flatten(2).transpose(1, 2)), None),
    "every other pixel": (Fn(lambda m, x: x[..., ::2, 1::2]), (-1, 4, -1, -1)),
    "reflection": (nn.ReflectionPad2d(2), (-1, 4, -1, -1)),
    "centre crop": (Fn(lambda m, x: x[..., int(x.shape[2]) // 4 : 3 * int(x.shape[2]) // 4, :]), (-1, 4, 8, 8)),
    "middle row": (Fn(lambda m, x: x[:, :, int(x.shape[2]) // 2]), (-1, 4, 8, 8)),
    "resize": (Fn(lambda m, x: F.interpolate(x[..., ::2], [int(size) for size in x.shape[2:]])), (-1, 4, 8, 8)),
    "pad to a multiple": (Fn(lambda m, x: F.pad(x, (0, -int(x.shape[3]) % 5))), (-1, 4, 8, 8)),
    "spread": (Fn(lambda m, x: x.mean((2, 3), True).expand(-1, -1, int(x.shape[2]), int(x.shape[3]))), (-1, 4, 8, 8)),
    "windows": (Fn(lambda m, x: x.reshape(int(x.shape[0]), int(x.shape[2]) // 2, -1)), (-1, 4, 8, 8)),
    "samples as channels": (Fn(lambda m, x: x.reshape(int(x.shape[0]) * 4, 1, 8, 8)), (1, 4, 8, 8)),
    "two views": (Fn(lambda m, x: torch.cat([x, -x]).amax((2, 3)).view(2, -1, 4).amax(0)), (1, 4, 8, 8)),
    "variance": (Fn(lambda m, x: x.var((2, 3))), None),
    "sum by pixels": (Fn(lambda m, x: x.sum((2, 3)) / int(x.shape[2] * x.shape[3])), (-1, 4, 8, 8)),
    "bands": (Fn(lambda m, x: x.split(4, 2)[0]), (-1, 4, 8, 8)),
    "border": (Fn(lambda m, x: x[..., 1:-1]), (-1, 4, 8, 8)),
    "BGR": (Fn(lambda m, x: x.flip(1)), (-1, 4, -1, -1)),
    "expanded gate": (Fn(lambda m, x: x * x.mean((2, 3), True).expand_as(x)), (-1, 4, -1, -1)),
    "first sample": (Fn(lambda m, x: x[0]), (1, 4, -1, -1)),
}


@pytest.mark.parametrize("dynamo", BOTH)
@pytest.mark.parametrize("name", FIXED_EXPORTS)
def test_fixed_export_is_right_at_every_shape_that_it_takes(server, load, name, dynamo):
    last, taken = FIXED_EXPORTS[name]
    net = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), last).eval()
    program = load(server.client, export(net, torch.zeros(1, 4, 8, 8), dynamo), tuning="off")
    assert taken in (None, program.info.inputs["x"])
    for shape in ((1, 4, 8, 8), (3, 4, 8, 8), (1, 4, 4, 16), (2, 4, 12, 12)):
        x = sample(*shape)
        if all(size in (-1, given) for size, given in zip(program.info.inputs["x"], shape, strict=True)):
            assert_like(program(x), [net(torch.from_numpy(x)).detach().numpy()])
        else:
            with pytest.raises(InvalidArgumentError, match="was exported for that size"):
                program(x)


def test_size_that_may_come_from_another_input_fixes_both():
    model = model_of("s = Constant<value_ints = [1, 3, 16, 16]>() r = Resize(x, , , s) y = Add(r, z)", "1,3,8,8")
    model.graph.input.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, (1, 3, 16, 16)))
    assert [each.shape for each in read_graph(model, None)._finished()[0].inputs] == [(-1, 3, 8, 8), (-1, 3, 16, 16)]


def test_image_without_a_batch_axis_keeps_its_height():
    net = Fn(lambda m, x: F.adaptive_avg_pool2d(x.permute(2, 0, 1)[None], 2)).eval()
    assert read_graph(export(net, torch.zeros(8, 6, 3), False), None)._finished()[0].inputs[0].shape == (8, 6, 3)


@pytest.mark.parametrize("function", [lambda m, x: x.var((2, 3)), lambda m, x: m.conv(x * 3e3) / 65535])
def test_float16_holds_a_count_of_pixels_and_a_small_factor(server, load, function):
    net, x = Fn(function, conv=nn.Conv2d(3, 4, 1)).eval().requires_grad_(False), sample(1, 3, 300, 300).astype("f2")
    model = export(net, torch.zeros(1, 3, 8, 8), False, free=[2, 3])
    y = load(server.client, model, dtype="float16", tuning="off")(x)
    assert relative_error(y, net.double()(torch.from_numpy(x).double()).numpy()) < 2e-3


def test_branch_on_a_size_is_taken_when_it_is_loaded(server, load):
    """PyTorch writes this for squeeze(-1), where it does not know the size."""
    test = "last = Constant<value_ints = [-1]>() s = Shape(p) n = Gather(s, last) one = Neg(last) c = Equal(n, one)"
    branches = "then_branch = a () => (t) { t = Squeeze(p, last) }, else_branch = b () => (e) { e = Identity(p) }"
    model, x = model_of(f"p = GlobalMaxPool(x) {test} y = If<{branches}>(c)", "N,3,H,W"), sample(2, 3, 4, 5)
    assert_like(load(server.client, model)(x), [x.max((2, 3))[..., None]])
    with pytest.raises(InvalidArgumentError, match=r"If \(control flow\)"):
        read_graph(model_of(f"p = Relu(x) {test} y = If<{branches}>(c)", "N,3,H,W"), None)


@pytest.mark.parametrize("free", [(), (0, 2, 3)])
@pytest.mark.parametrize("name", ["resnet", "densenet", "mobilenet_v2", "unet_transposed"])
def test_network_that_the_first_release_ran_needs_no_later_operator(name, free):
    graph, _ = read_graph(export(*build(name), False, free), "float16")._finished()
    assert {node.operator for node in graph.nodes} <= set(list(Operator)[: list(Operator).index(Operator.SOFTMAX) + 1])
    assert not any(each.dtype for each in (*graph.inputs, *graph.nodes))


@pytest.mark.slow
def test_densenet_from_onnxs_own_package(server, load):
    stem = Path(onnx.__file__).with_name("backend") / "test/data/light/light_densenet121"
    x = (np.arange(3 * 224 * 224).reshape(1, 3, 224, 224) / (3 * 224 * 224)).astype("f4")
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(f"{stem}_output_0.pb"))
    assert relative_error(load(server.client, f"{stem}.onnx", tuning="off")(x), expected) < 2e-3


def test_open_file(server, load, tmp_path):
    model, x, written = model_of("y = Conv(x, w)"), sample(1, 3, 8, 8), io.BytesIO()
    written.write(model.SerializeToString())
    assert_like(load(server.client, written)(x), expected := run_onnxruntime(model, x))
    onnx.save(model, path := tmp_path / f"{tmp_path.name}.onnx", save_as_external_data=True, size_threshold=0)
    with path.open("rb") as file:
        program = server.client.load_onnx(file)
    assert_like(program(x), expected)
    assert server.client.remove_program(path.stem)
    with path.open() as file, pytest.raises(InvalidArgumentError, match="open it with the mode 'rb'"):
        server.client.load_onnx(file)


@pytest.mark.slow
def test_module_in_one_line_returns_its_own_structure_of_tensors(server, load):
    def run(m, x):
        y = m.conv(x)
        return {"scores": y.softmax(1), "nothing": None, "labels": [y.argmax(1)]}

    net, x = Fn(run, conv=nn.Conv2d(3, 4, 3)).eval(), torch.from_numpy(sample(2, 3, 6, 7))
    served, other = (remote.load(net, x[:1], client=server.client, dtype=dtype) for dtype in (None, torch.bfloat16))
    torch.testing.assert_close(served(x), net(x))
    torch.testing.assert_close(other(x)["scores"], net(x)["scores"].bfloat16(), atol=0.02, rtol=0)
    with pytest.raises(InvalidArgumentError, match="takes 1 tensors, but was given ndarray"):
        served(x.numpy())
    assert all(server.client.remove_program(each.program.name) for each in (served, other))
    scores, _ = load(server.client, torch.onnx.export(net, (x,), verbose=False))(x)
    torch.testing.assert_close(torch.from_numpy(scores), net(x)["scores"])
    net.conv.train()
    with pytest.raises(InvalidArgumentError, match=r"call eval\(\)"):
        remote.load(net, x, client=server.client)
