"""The proof that a graph keeps samples apart, against what NumPy computes for a batch and for each sample alone."""

import numpy as np
import pytest

from convserve.client import Graph
from convserve.client.onnx import read_graph
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.server.compiler.batch_axis import why_not_separable
from tests.support import miniatures

SAMPLE = (4, 6, 2)


def reason_for(build):
    graph = Graph("float32")
    graph.output("y", build(graph, graph.input("x", SAMPLE[0], 2)))
    return why_not_separable(graph._finished()[0], [TensorSpec(DType.FLOAT32, (1, *SAMPLE))])


def batch_of(g, x):
    return g.slice(g.shape(x), 0, 0, 1)


def sizes(g, *parts):
    return g.concat([g.constant([each], "int64") if isinstance(each, int) else each for each in parts], 0)


def token(g, x):
    return g.expand(g.constant(np.ones((1, 1, 6, 2), "f4")), sizes(g, batch_of(g, x), 1, 6, 2))


SEPARABLE = {
    "a view by the batch": lambda g, x: g.reshape(x, sizes(g, batch_of(g, x), -1)),
    "channels folded into the batch": lambda g, x: g.reshape(g.softmax(g.reshape(x, (-1, 12)), 1), (-1, 4, 12)),
    "a multiple of the batch": lambda g, x: g.reshape(x, sizes(g, g.multiply(batch_of(g, x), 4), 12)),
    "the batch moved and back": lambda g, x: g.transpose(g.softmax(g.transpose(x, (1, 0, 2, 3)), 0), (1, 0, 2, 3)),
    "a token for each sample": lambda g, x: g.concat([token(g, x), x], 1),
    "a division by the width": lambda g, x: g.divide(x, g.cast(g.slice(g.shape(x), 0, 3, 4))),
    "group normalisation": lambda g, x: g.group_norm(x, 2),
}
MIXING = {
    "a mean over the batch": lambda g, x: g.subtract(x, g.mean(x, 0, keepdims=True)),
    "a softmax over it": lambda g, x: g.softmax(x, 0),
    "a division by it": lambda g, x: g.divide(x, g.cast(batch_of(g, x))),
    "a division by it, up to 8": lambda g, x: g.divide(x, g.cast(g.minimum(batch_of(g, x), 8))),
    "a test for a large one": lambda g, x: g.multiply(x, g.cast(g.less(batch_of(g, x), 8))),
    "a test for one size": lambda g, x: g.multiply(x, g.cast(g.equal(batch_of(g, x), 4))),
    "a rounded share of it": lambda g, x: g.add(x, g.cast(g.divide(batch_of(g, x), 2000, truncate=True))),
    "a share that is whole at one size": lambda g, x: g.add(
        x, g.cast(g.divide(g.multiply(batch_of(g, x), 100), 1031, truncate=True))
    ),
    "a multiple that wraps": lambda g, x: g.add(x, g.cast(g.cast(g.multiply(batch_of(g, x), 2**31), "int32"))),
    "each sample's position": lambda g, x: g.add(x, g.cast(g.reshape(g.arange(0, batch_of(g, x)), (-1, 1, 1, 1)))),
    "the first 5,000 samples": lambda g, x: g.slice(x, 0, 0, 5000),
    "the samples reversed": lambda g, x: g.slice(x, 0, -1, -(2**62), -1),
    "the batch twice": lambda g, x: g.concat([x, x], 0),
    "the first sample for all": lambda g, x: g.add(x, g.gather(x, [0], 0)),
    "pairs of samples": lambda g, x: g.reshape(x, (-1, 96)),
    "a reshape across the batch": lambda g, x: g.reshape(g.transpose(x, (1, 0, 2, 3)), (-1, 4, 6, 2)),
    "the batch second": lambda g, x: g.transpose(x, (1, 0, 2, 3)),
    "a layer along the batch": lambda g, x: g.transpose(
        g.conv(g.transpose(x, (2, 1, 0, 3)), np.ones((4, 4, 3, 1)), padding=(1, 0)), (2, 1, 0, 3)
    ),
    "a constant": lambda g, x: g.constant(np.ones((1, 3), "f4")),
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_samples_are_proved_apart(name):
    assert reason_for(SEPARABLE[name]) is None


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_never_taken_for_a_batch(name):
    assert reason_for(MIXING[name])


def random_step(rng, g, tensor, shape):
    """An operator on the graph and in NumPy. `shape` is at a batch of 7, so the batch is in the multiples of 7."""
    axis, order = int(rng.integers(len(shape))), rng.permutation(len(shape)).tolist()
    free = next((at for at, size in enumerate(shape) if size % 7 == 0), 0)
    target = [shape[at] for at in order]
    target[order.index(free)] = -1
    if rng.integers(2) and len(target) > 2:
        target[:2] = [-1 if -1 in target[:2] else target[0] * target[1]]
    pads = [(1, 0) if at == axis else (0, 0) for at in range(len(shape))]
    steps = [
        (lambda: g.transpose(tensor, order), lambda a: a.transpose(order)),
        (lambda: g.reshape(tensor, target), lambda a: a.reshape(target)),
        (lambda: g.subtract(tensor, g.mean(tensor, axis, keepdims=True)), lambda a: a - a.mean(axis, keepdims=True)),
        (lambda: g.concat([tensor, g.negate(tensor)], axis), lambda a: np.concatenate([a, -a], axis)),
        (lambda: g.slice(tensor, axis, -1, -(2**62), -1), lambda a: np.flip(a, axis)),
        (lambda: g.gather(tensor, [0, 0], axis), lambda a: a.take([0, 0], axis)),
        (lambda: g.pad(tensor, pads), lambda a: np.pad(a, pads)),
        (lambda: g.add(tensor, g.transpose(tensor, order)), lambda a: a + a.transpose(order)),
    ]
    return steps[rng.choice(len(steps), p=[0.25, 0.3, 0.15, *[0.06] * 5])]


def test_whatever_is_proved_apart_is_so_in_numpy():
    verdicts = []
    for seed in range(400):
        rng, g, functions = np.random.default_rng(seed), Graph("float32"), []
        tensor, x = g.input("x", SAMPLE[0], 2), rng.standard_normal((7, *SAMPLE))

        def run(array, functions=functions):
            for function in functions:
                array = function(array)
            return array

        for _ in range(5):
            in_graph, in_numpy = random_step(rng, g, tensor, run(x).shape)
            try:
                in_numpy(run(x))
                tensor = in_graph()
            except (InvalidArgumentError, ValueError):
                continue
            functions.append(in_numpy)
        order = sorted(range(run(x).ndim), key=lambda axis: run(x).shape[axis] % 7 > 0)
        functions.append(lambda array, order=order: array.transpose(order))
        g.output("y", g.transpose(tensor, order))
        verdicts.append(why_not_separable(g._finished()[0], [TensorSpec(DType.FLOAT32, x.shape)]) is None)
        if verdicts[-1]:
            assert np.allclose(run(x), np.concatenate([run(x[:1]), run(x[1:3]), run(x[3:])])), seed
    assert 40 < sum(verdicts) < 360


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dynamo", "free"),
    [
        *((name, False, free) for name in miniatures.RECIPES if name != "vae_decoder" for free in (False, True)),
        *((name, True, True) for name in ("shufflenet_v2", "fpn")),
    ],
)
def test_deployed_networks_are_batched(name, dynamo, free):
    net, x = miniatures.build(name)
    model = miniatures.export(net, x, dynamo, miniatures.free_axes(name, x.ndim) if free else ())
    graph = read_graph(model, None)._finished()[0]
    assert why_not_separable(graph, [TensorSpec(DType(x.numpy().dtype.name), tuple(x.shape))]) is None
