"""What becomes one kernel, what joins a convolution, and what is written in place."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convserve.client import Graph
from convserve.client.onnx import read_graph
from convserve.core.problem import Convolution, Gate
from convserve.server.engines.loops.kernel import Kernel, count_of
from tests.support.lowered import lowered_for, run_lowered
from tests.support.miniatures import Fn, build, export
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).standard_normal((2, 8, 6, 6), "f4")


def steps_of(net, x=X, **options):
    """Its work, in the layout that a GPU gets, once its results have been compared with PyTorch's."""
    graph = read_graph(export(net.eval().requires_grad_(False), torch.from_numpy(x), False, **options), None)
    assert relative_error(run_lowered(graph, [x])[0], net(torch.from_numpy(x)).numpy()) < 1e-5
    return [work for work, _ in lowered_for(graph, [x]).instructions]


def layers_of(steps):
    return [step for step in steps if isinstance(step, Convolution)]


@pytest.mark.parametrize(
    ("function", "gate"),
    [
        (F.silu, Gate.SILU),
        (lambda x: x.sigmoid() * x, Gate.SILU),
        (F.gelu, Gate.GELU),
        (lambda x: 0.5 * x * (1 + torch.erf(x * 2**-0.5)), Gate.GELU),
        (lambda x: F.gelu(x, approximate="tanh"), Gate.GELU_TANH),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), Gate.GELU_TANH),
        (F.hardswish, Gate.HARD_SWISH),
        (lambda x: x * F.relu6(x + 3) / 6, Gate.HARD_SWISH),
        (lambda x: x * (F.relu6(x + 3) / 6), Gate.HARD_SWISH),
        (lambda x: x * (x * 1.702).sigmoid(), None),
        (lambda x: x * F.relu6(x + 3) / 6.01, None),
        (lambda x: x * (x + 3).clamp(0, 50) / 6, None),
    ],
)
def test_spelling_of_a_gate_joins_the_convolution_and_a_look_alike_does_not(function, gate):
    (layer,) = layers_of(steps_of(Fn(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(8, 8, 3)), opset_version=13))
    assert (layer.activation and layer.activation.gate) == gate


def test_chain_of_pointwise_operators_and_index_maps_is_one_kernel():
    def chain(m, x):
        a, b = F.pad(F.pixel_shuffle(m.norm(x), 2), (1, 1, 2, 0), "reflect").chunk(2, 1)
        return F.interpolate(torch.cat([a.tanh() * a, b.flip(2)], 1), scale_factor=2).permute(0, 2, 3, 1) / 3

    assert [type(step) for step in steps_of(Fn(chain, norm=nn.BatchNorm2d(8)))] == [Kernel]


@pytest.mark.parametrize("norm", [nn.LayerNorm(6), nn.InstanceNorm2d(8, affine=True), nn.Softmax(1)], ids=str)
def test_normalisation_is_one_kernel_with_what_surrounds_it(norm):
    assert len(steps_of(Fn(lambda m, x: F.gelu(m.norm(x * x + 1)), norm=norm))) == 1


def test_convnext_block_is_three_layers_and_one_kernel():
    net = nn.Sequential(nn.Conv2d(8, 8, 1), build("convnext")[0][2])
    _, _, depthwise, norm, widening, narrowing, _ = steps_of(net)
    assert len(norm.reductions) == 2
    assert (depthwise.groups, widening.activation.gate, narrowing.residual) == (8, Gate.GELU, True)


def test_dense_block_writes_each_layers_channels_once():
    def block(m, x):
        parts = [m.first(x)]
        for layer in m.layers:
            parts.append(layer(torch.cat(parts, 1)))
        return torch.cat(parts, 1).relu()

    layers = [nn.Sequential(nn.BatchNorm2d(8 * at), nn.ReLU(), nn.Conv2d(8 * at, 8, 1)) for at in range(1, 13)]
    steps = steps_of(Fn(block, first=nn.Conv2d(8, 8, 1), layers=layers))
    kernels = [step for step in steps if isinstance(step, Kernel)]
    copies = [each for each in kernels if all(store.value.function == "load" for store in each.stores)]
    assert len(layers_of(steps)) == 13
    assert sum(count_of(each.loops) * len(each.stores) for each in copies) <= 14 * X.size


def test_very_long_chain_is_cut_into_kernels():
    graph, expected = Graph("float64"), X.astype("f8")
    x = graph.input("x", 8)
    for _ in range(300):
        x = graph.sin(graph.add(x, graph.transpose(x, (0, 1, 3, 2))))
        expected = np.sin(expected + expected.swapaxes(2, 3))
    graph.output("y", x)
    np.testing.assert_allclose(run_lowered(graph, [X.astype("f8")])[0], expected, 1e-9)
    assert len(lowered_for(graph, [X.astype("f8")]).instructions) < 150
