"""Small graphs that use each of `Graph`'s operators, with the same computation in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from convserve.client import Graph
from tests.support.oracle import relative_error

IMAGE = (2, 16, 6, 10)
SCALE, BIAS = np.linspace(0.5, 2, 16), np.linspace(-1, 1, 16)
COLUMN, MATRIX = SCALE[:, None, None], np.cos(np.arange(70.0)).reshape(7, 10).round(1)
T = torch.tensor
ALLOWED = {"float64": 1e-12, "float32": 3e-6, "float16": 1.5e-3, "bfloat16": 1.2e-2}


def interpolate(**keywords):
    return lambda x: F.interpolate(x, **keywords)


def dense_block(join, layer, x):
    parts = [x]
    for at in range(9):
        parts.append(layer(join(parts), at))
    return join(parts)


def unary(*names):
    return {
        name: (lambda g, x, name=name: getattr(g, name)(x), getattr(F, name, None) or getattr(torch, name))
        for name in names
    }


# By name: what the graph computes from x, what PyTorch does, and the shape of x if it is not IMAGE.
CASES = {
    **unary("abs", "sign", "floor", "ceil", "round", "exp", "sin", "cos", "tanh", "erf", "silu", "mish", "gelu", "elu"),
    "softplus": (lambda g, x: g.softplus(g.multiply(x, 40)), lambda x: F.softplus(x * 40, threshold=700)),
    "gelu_tanh": (lambda g, x: g.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "hard": (
        lambda g, x: g.subtract(g.hard_swish(g.multiply(x, 3)), g.hard_sigmoid(x)),
        lambda x: F.hardswish(x * 3) - F.hardsigmoid(x),
    ),
    "prelu": (lambda g, x: g.prelu(x, SCALE), lambda x: F.prelu(x, T(SCALE))),
    "roots": (
        lambda g, x: g.add(g.log(g.add(g.sqrt(g.abs(x)), 1)), g.power(g.abs(x), 1.5)),
        lambda x: (x.abs().sqrt() + 1).log() + x.abs() ** 1.5,
    ),
    "broadcast": (
        lambda g, x: g.divide(g.subtract(1, g.multiply(x, g.slice(x, 1, 0, 1))), COLUMN),
        lambda x: (1 - x * x[:, :1]) / T(COLUMN),
    ),
    "remainders": (lambda g, x: g.add(g.modulo(x, -0.75), g.fmod(x, 0.5)), lambda x: x % -0.75 + x.fmod(0.5)),
    "choices": (
        lambda g, x: g.where(
            g.logical_or(g.logical_and(g.less(x, 1), g.less_equal(0, x)), g.logical_not(g.equal(x, x))),
            g.negate(x),
            g.minimum(g.maximum(x, -1), 2),
        ),
        lambda x: torch.where((x < 1) & (x >= 0), -x, x.clamp(-1, 2)),
    ),
    "pixels": (
        lambda g, x: g.cast(g.multiply(g.transpose(x, (0, 2, 3, 1)), 128), "uint8"),
        lambda x: (x.permute(0, 2, 3, 1) * 128).clamp(0, 255).to(torch.uint8),
    ),
    "integers": (
        lambda g, x: g.divide(g.multiply(g.cast(g.multiply(x, 16), "int8"), 9), -4, truncate=True),
        lambda x: torch.div((x * 16).to(torch.int8) * 9, -4, rounding_mode="trunc"),
    ),
    "colours": (
        lambda g, x: g.add(g.transpose(x, (0, 2, 3, 1)), [1, 2, 3]),
        lambda x: x.permute(0, 2, 3, 1) + T([1, 2, 3]),
        (2, 3, 6, 12),
    ),
    "mask": (lambda g, x: g.less(0, x), lambda x: x > 0),
    "shuffle": (
        lambda g, x: g.reshape(g.transpose(g.reshape(x, (0, 2, 8, -1)), (0, 2, 1, 3)), g.shape(x)),
        lambda x: F.channel_shuffle(x, 2),
    ),
    "slices": (
        lambda g, x: g.concat([*g.split(x, 3)[::-1], g.slice(x, (1, 3), step=(-2, -1))]),
        lambda x: torch.cat([*x.chunk(3, 1)[::-1], x.flip(1, 3)[:, ::2]], 1),
    ),
    "sizes": (lambda g, x: g.add(*g.split(x, [4, 2, 4], -1)[::2]), lambda x: x[..., :4] + x[..., 6:]),
    "gather": (lambda g, x: g.gather(x, [[3, -1], [0, 3]], 2), lambda x: x[:, :, T([[3, -1], [0, 3]])]),
    "expand": (
        lambda g, x: g.expand(g.unsqueeze(g.squeeze(g.slice(x, 1, 2, 3), 1), -1), (3,)),
        lambda x: x[:, 2, :, :, None].expand(-1, -1, -1, 3),
    ),
    "grid": (
        lambda g, x: g.add(x, g.cast(g.arange(0, g.gather(g.shape(x), -1, 0)))),
        lambda x: x + torch.arange(x.shape[-1]),
        (1, 2, 1100),
    ),
    **{
        f"pad_{mode}": (
            lambda g, x, mode=mode: g.pad(x, [(1, 2), (3, -1)], mode),
            lambda x, mode=mode: F.pad(x[..., :-1], (3, 0, 1, 2), mode),
        )
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "pad_channels": (
        lambda g, x: g.pad(x, [(8, 8), (0, 0), (0, 1)], value=2),
        lambda x: F.pad(x, (0, 1, 0, 0, 8, 8), value=2),
    ),
    "pad_symmetric": (
        lambda g, x: g.pad(x, 7, "symmetric"),
        lambda x: T(np.pad(x.numpy(), [(0, 0), (0, 0), (7, 7), (7, 7)], "symmetric")),
    ),
    "nearest": (lambda g, x: g.resize(x, scale=2), interpolate(scale_factor=2)),
    "nearest_odd": (
        lambda g, x: g.resize(x, (13, 7), mode="nearest-exact"),
        interpolate(size=(13, 7), mode="nearest-exact"),
    ),
    "bilinear": (lambda g, x: g.resize(x, scale=1.7, mode="linear"), interpolate(scale_factor=1.7, mode="bilinear")),
    "trilinear": (
        lambda g, x: g.resize(x, (5, 4, 9), mode="linear", align_corners=True),
        interpolate(size=(5, 4, 9), mode="trilinear", align_corners=True),
        (1, 8, 3, 6, 4),
    ),
    "bicubic": (lambda g, x: g.resize(x, (9, 8), mode="cubic"), interpolate(size=(9, 8), mode="bicubic")),
    **{
        f"antialiased_{mode}": (
            lambda g, x, mode=mode: g.resize(x, (7, 9), mode=mode, antialias=True),
            interpolate(size=(7, 9), mode=f"bi{mode}", antialias=True),
            (1, 3, 40, 64),
        )
        for mode in ("linear", "cubic")
    },
    "pixel_shuffle": (lambda g, x: g.depth_to_space(x, 2), lambda x: F.pixel_shuffle(x, 2)),
    "pixel_unshuffle": (lambda g, x: g.space_to_depth(x, 2), lambda x: F.pixel_unshuffle(x, 2)),
    "dense": (lambda g, x: g.gelu(g.dense(x, MATRIX)), lambda x: F.gelu(x @ T(MATRIX).T)),
    "dense_block": (
        lambda g, x: dense_block(g.concat, lambda y, at: g.max_pool(g.slice(g.sin(y), 1, -8 - at, -at or None), 1), x),
        lambda x: dense_block(lambda parts: torch.cat(parts, 1), lambda y, at: y.sin()[:, -8 - at : -at or None], x),
    ),
    "extremes": (
        lambda g, x: g.subtract(g.max(x, (1, 3)), g.min(x, (1, 3))),
        lambda x: x.amax((1, 3)) - x.amin((1, 3)),
    ),
    "product": (lambda g, x: g.product(x, 2), lambda x: x.prod(2)),
    "labels": (lambda g, x: g.add(g.argmax(x, 1), g.argmin(x, 1)), lambda x: x.argmax(1) + x.argmin(1)),
    "log_softmax": (lambda g, x: g.log_softmax(g.multiply(x, 32)), lambda x: F.log_softmax(x * 32, 1)),
    "layer_norm": (
        lambda g, x: g.layer_norm(g.transpose(x, (0, 2, 3, 1)), -1, SCALE, BIAS),
        lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (16,), T(SCALE), T(BIAS)),
    ),
    "local_response": (lambda g, x: g.local_response_norm(x, 5, 0.5), lambda x: F.local_response_norm(x, 5, 0.5)),
}
# Short rows are one kernel. Long ones are split, here with a remainder. A pooling puts x in the engine's layout.
for size, shape in (("short", IMAGE), ("long", (2, 16, 136, 131))):
    CASES |= {
        f"{name}_{size}": (lambda g, x, ours=ours: ours(g, g.max_pool(x, 1)), theirs, shape)
        for name, (ours, theirs) in {
            "sum": (lambda g, x: g.sum(g.abs(x), (2, 3)), lambda x: x.abs().sum((2, 3))),
            "gate": (
                lambda g, x: g.multiply(x, g.sigmoid(g.global_average_pool(x))),
                lambda x: x * x.mean((2, 3), True).sigmoid(),
            ),
            "argmax": (lambda g, x: g.argmax(g.flatten(x), 1), lambda x: x.flatten(1).argmax(1)),
            "softmax": (lambda g, x: g.multiply(g.softmax(g.flatten(x)), 1e3), lambda x: x.flatten(1).softmax(1) * 1e3),
            "instance_norm": (
                lambda g, x: g.instance_norm(x, SCALE, BIAS),
                lambda x: F.instance_norm(x, weight=T(SCALE), bias=T(BIAS)),
            ),
            "group_norm": (
                lambda g, x: g.silu(g.group_norm(x, 4, SCALE, BIAS)),
                lambda x: F.silu(F.group_norm(x, 4, T(SCALE), T(BIAS))),
            ),
        }.items()
    }


def case(name, dtype):
    """Its graph, its input, and PyTorch's result in float64."""
    ours, theirs, shape = (*CASES[name], IMAGE)[:3]
    graph = Graph(dtype)
    graph.output("y", ours(graph, graph.input("x", shape[1], len(shape) - 2)))
    x = np.random.default_rng(0).standard_normal(shape).astype(graph._dtype.numpy)
    return graph, x, theirs(torch.from_numpy(x.astype("f8"))).numpy()


def assert_right(got, expected, dtype):
    assert (got.shape, got.dtype.name) == (expected.shape, dtype if expected.dtype == "f8" else expected.dtype.name)
    if expected.dtype == "f8":
        assert relative_error(got, expected) <= ALLOWED[dtype]
    else:
        np.testing.assert_array_equal(got, expected)
