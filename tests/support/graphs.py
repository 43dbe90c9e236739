"""A graph and the same network in PyTorch float64, built side by side."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from convserve.client import Graph
from convserve.core.problem import RELU, ActivationFunction, Gate
from convserve.server.programs.store import ProgramStore, ProgramUpload
from tests.support.inprocess import problem_of
from tests.support.oracle import TOLERANCES, Case, random_array, relative_error, to_layout


def doubles(array):
    return torch.from_numpy(np.asarray(array).astype("f8"))


def pool(kind, x, window, stride=None, padding=0, dilation=1, ceil_mode=False, count_padding=True):
    rank = x.ndim - 2
    if kind == "max_pool":
        return getattr(F, f"max_pool{rank}d")(x, window, stride, padding, dilation, ceil_mode)
    return getattr(F, f"avg_pool{rank}d")(x, window, stride, padding, ceil_mode, count_padding)


def transposed(x, w, bias, **keywords):
    return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, bias, **keywords)


REFERENCES = {
    "conv": lambda x, w, bias, **keywords: getattr(F, f"conv{x.ndim - 2}d")(x, w, bias, **keywords),
    "conv_transpose": transposed,
    "dense": lambda x, w, bias, groups=1: F.conv1d(x[..., None], w[..., None], bias, groups=groups)[..., 0],
    "add": torch.add,
    "concat": torch.cat,
    "max_pool": lambda *given, **keywords: pool("max_pool", *given, **keywords),
    "average_pool": lambda *given, **keywords: pool("average_pool", *given, **keywords),
    "global_max_pool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "global_average_pool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "flatten": lambda x: x.flatten(1),
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "clip": torch.clamp,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "silu": F.silu,
    "gelu": F.gelu,
    "hard_swish": F.hardswish,
}


class Twin:
    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.graph, self.rng = dtype, Graph(dtype), np.random.default_rng(seed)
        self.inputs, self.outputs, self._nodes = [], [], []

    def input(self, channels, spatial_axes=2):
        self.inputs.append(self.graph.input(f"in{len(self.inputs)}", channels, spatial_axes))
        return self.inputs[-1]

    def output(self, *tensors):
        for tensor in tensors:
            self.graph.output(f"out{len(self.outputs)}", tensor)
            self.outputs.append(tensor)
        return self

    def op(self, name, *arguments, **keywords):
        result = getattr(self.graph, name)(*arguments, **keywords)
        self._nodes.append((result, name, arguments, keywords))
        return result

    def layer(self, name, x, w_shape, bias=True, **keywords):
        is_transposed = name == "conv_transpose"
        terms = np.prod(w_shape) // w_shape[is_transposed]
        channels = w_shape[1] * keywords.get("groups", 1) if is_transposed else w_shape[0]
        w, b = self.array(w_shape, 2 / terms**0.5), self.array((channels,)) if bias else None
        return self.op(name, x, w, b, **keywords)

    def array(self, shape, scale=1):
        return random_array(self.rng, shape, self.dtype, scale)

    def expected(self, *arrays, rounded=False):
        values = {tensor: doubles(array) for tensor, array in zip(self.inputs, arrays, strict=True)}

        def known(given):
            if isinstance(given, list):
                return list(map(known, given))
            return doubles(given) if isinstance(given, np.ndarray) else values.get(given, given)

        for result, name, arguments, keywords in self._nodes:
            values[result] = REFERENCES[name](*map(known, arguments), **keywords)
            if rounded:
                values[result] = values[result].to(getattr(torch, self.dtype)).double()
        return [values[tensor].numpy() for tensor in self.outputs]

    def assert_right(self, results, *arrays):
        results = results if isinstance(results, tuple) else (results,)
        references = (self.expected(*arrays, rounded=rounded) for rounded in (False, True))
        for actual, expected, rounded in zip(results, *references, strict=True):
            assert (actual.shape, actual.dtype.name) == (expected.shape, self.dtype)
            # Later layers magnify what earlier ones have rounded, by as much as PyTorch shows.
            assert relative_error(actual, expected) <= TOLERANCES[self.dtype] + 3 * relative_error(rounded, expected)

    def check(self, program, *shapes, **keywords):
        arrays = [self.array(shape) for shape in shapes]
        self.assert_right(program(*arrays, **keywords), *arrays)


def block(dtype="float32", seed=0, channels=8):
    """A small classifier with a residual block."""
    twin = Twin(dtype, seed)
    x = twin.op("relu", twin.layer("conv", twin.input(3), (channels, 3, 3, 3), padding=1))
    y = twin.op("relu", twin.op("add", twin.layer("conv", x, (channels, channels, 3, 3), padding=1), x))
    return twin.output(twin.layer("dense", twin.op("flatten", twin.op("global_average_pool", y)), (5, channels)))


def random_network(seed, dtype):
    """Also returns its number of spatial axes, each of which must have a size of 4 or more."""
    twin, rank = Twin(dtype, seed), 1 + seed % 3
    rng, tensors = twin.rng, [twin.input(3, rank)]

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def activated(x):
        kind = pick(
            ("relu",), ("leaky_relu", 0.2), ("leaky_relu", -3), ("clip", 0, 1.5), ("clip", -0.5, 1), ("sigmoid",)
        )
        return twin.op(kind[0], x, *kind[1:]) if rng.random() < 0.8 else x

    def conv(x, filters):
        taps, groups = pick(1, 3), x.shape[1] if x.shape[1] == filters and rng.random() < 0.3 else 1
        shape = (filters, x.shape[1] // groups, *[taps] * rank)
        return twin.layer("conv", x, shape, pick(True, True, False), padding=taps // 2, groups=groups)

    for _ in range(4):
        x, other, kind = tensors[-1], pick(*tensors), pick("conv", "residual", "residual", "add", "concat", "pool")
        if kind == "conv":
            y = conv(x, pick(3, 8, 16))
        elif kind == "residual":
            y = twin.op("add", *(conv(x, other.shape[1]), other)[:: pick(1, -1)])
        elif kind == "add":
            y = twin.op("add", x, other if other.shape == x.shape else x)
        elif kind == "concat":
            y = twin.op("concat", [x, other], 1)
        else:
            y = twin.op(pick("max_pool", "average_pool"), x, 3, stride=1, padding=1)
        tensors.append(activated(y))
    small = twin.op(pick("max_pool", "average_pool"), tensors[-1], 2, ceil_mode=pick(True, False))
    up = activated(twin.layer("conv_transpose", small, (small.shape[1], 4, *[3] * rank), stride=2, output_padding=1))
    pooled = twin.op("flatten", twin.op(pick("global_max_pool", "global_average_pool"), tensors[-1]))
    ends = (
        up,
        twin.op("softmax", twin.op("sigmoid", up), int(rng.integers(-2, 2 + rank))),
        activated(twin.layer("dense", pooled, (7, pooled.shape[1]))),
        twin.op("concat", [twin.op("flatten", small), pooled], 1),
        twin.layer("dense", pooled, (pooled.shape[1], 1), groups=pooled.shape[1]),
        twin.op("concat", [small, small], pick(0, -1)),
        pick(*tensors),
    )
    return twin.output(*(ends[at] for at in rng.permutation(len(ends))[:3])), rank


ACTIVATIONS = {
    None: lambda y: y,
    RELU: torch.relu,
    ActivationFunction(low=0, high=1.5): lambda y: y.clamp(0, 1.5),
    ActivationFunction(0.25): lambda y: F.leaky_relu(y, 0.25),
    ActivationFunction(sigmoid=True): torch.sigmoid,
    ActivationFunction(gate=Gate.SILU): F.silu,
    ActivationFunction(gate=Gate.GELU): F.gelu,
    ActivationFunction(gate=Gate.GELU_TANH): lambda y: F.gelu(y, approximate="tanh"),
    ActivationFunction(gate=Gate.HARD_SWISH): F.hardswish,
}


def fused_case(activation, residual, last, dtype, channels=16):
    """A strided convolution with a bias and these, as a problem, its inputs and PyTorch's result."""
    twin, layout = Twin(dtype), "channels_last" if last else "channels_first"
    case = Case((2, channels, 11, 12), (16, channels, 3, 3), dtype, 2, 1, layout=layout, bias=True)
    x, w, bias, addend = twin.array(case.x), twin.array(case.w, 0.1), twin.array((16,)), twin.array((2, 16, 6, 6))
    y = F.conv2d(doubles(x), doubles(w), doubles(bias), 2, 1) + doubles(addend) * residual
    x, w, addend, expected = (
        np.ascontiguousarray(to_layout(each, layout))
        for each in (x, w, addend, ACTIVATIONS.get(activation, torch.clone)(y).numpy())
    )
    problem = replace(problem_of(case, "forward"), residual=residual, activation=activation)
    return problem, [x, w, bias, addend][: 3 + residual], expected


def store(config, name, twin, policy, max_batch=32):
    """Stores the program with no server."""
    graph, weights = twin.graph._finished()
    with closing(ProgramUpload(ProgramStore(config), "", name, graph, policy, max_batch)) as upload:
        for weight in weights:
            upload.write(memoryview(weight.tobytes()))
        return upload.commit()
