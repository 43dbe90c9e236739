"""Random problems on resident tensors, on shared arrays, from asyncio, and with parts of a batch overlapped."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from convserve.client import connect_async
from tests.support.oracle import FLOATS, OPS, Case, assert_close, random_case
from tests.support.transports import keywords_for

pytestmark = pytest.mark.conformance


def with_operands(client, convert, finish):
    """A stand-in for the client that converts each array on its way in."""

    def calling(op):
        def call(first, second, *shape, **keywords):
            return finish(getattr(client, op), (convert(first), convert(second), *shape), keywords)

        return call

    return SimpleNamespace(**{op: calling(op) for op in OPS})


@pytest.mark.parametrize("seed", range(12))
def test_resident_operands_and_results(client, served_or_refused, seed):
    case, held = random_case(seed, (*FLOATS, "float16", "complex64")), []

    def put(array):
        held.append((client.put(array), array))
        return held[-1][0]

    resident = with_operands(client, put, lambda call, given, more: call(*given, keep=True, **more).numpy())
    with served_or_refused(case.dtype):
        for op in OPS:
            case.check(resident, op)
    for tensor, array in held:
        assert tensor.numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_training_step_on_resident_tensors(client, dtype):
    stem = Case((4, 3, 32, 32), (16, 3, 7, 7), dtype, stride=2, padding=3)
    second = Case((4, 16, 16, 16), (16, 16, 3, 3), dtype, padding=1)
    (x, w1, _), (_, w2, dy) = stem.operands(), second.operands(seed=1)
    w1, w2 = w1 / 16, w2 / 16
    on_server = [client.put(array) for array in (x, w1, w2, dy)]
    for _ in range(2):
        hidden = client.forward(*on_server[:2], stride=2, padding=3, keep=True)
        dh, dw2, db2 = client.backward(on_server[3], hidden, on_server[2], padding=1, keep=True)
        dx, dw1, _ = client.backward(dh, *on_server[:2], stride=2, padding=3)
        h, g = hidden.numpy(), dh.numpy()
        for actual, expected in (
            (h, stem.expected("forward", x, w1, g)),
            (g, second.expected("dgrad", h, w2, dy)),
            (dw2.numpy(), second.expected("wgrad", h, w2, dy)),
            (db2.numpy(), dy.astype("f8").sum((0, 2, 3))),
            (dx, stem.expected("dgrad", x, w1, g)),
            (dw1, stem.expected("wgrad", x, w1, g)),
            # A kept gradient as a filter.
            (client.forward(on_server[3], dw2, padding=1), second.expected("forward", dy, dw2.numpy(), dy)),
        ):
            assert_close(actual, expected, dtype)


@pytest.mark.parametrize("seed", range(6))
def test_shared_arrays_in_and_out(clients, served_or_refused, seed):
    client, case = clients["shared"], random_case(seed, (*FLOATS, "float16", "complex64"))

    def share(array):
        shared = client.empty(array.shape, array.dtype)
        shared[...] = array
        return shared

    with served_or_refused(case.dtype):
        for op in OPS:
            out = share(np.full_like(case.check(client, op), np.nan))
            assert (
                case.check(with_operands(client, share, lambda call, given, more: call(*given, **more)), op, out=out)
                is out
            )


@pytest.mark.parametrize("seed", range(6))
def test_asyncio_client(server, served_or_refused, transport, seed):
    case = random_case(seed, (*FLOATS, "float16", "complex64"))
    operands = case.operands()

    async def all_at_once():
        async with connect_async(server.address, **keywords_for(transport)) as client:
            return await asyncio.gather(*(case.call(client, op, *operands, case.bias_for(op)) for op in OPS))

    with served_or_refused(case.dtype):
        for op, actual in zip(OPS, asyncio.run(all_at_once()), strict=True):
            assert_close(actual, case.expected(op, *operands, case.bias_for(op)), case.dtype, case.policy["precision"])


# It reads so little of x that even a CPU can afford to run it again for each part.
SPARSE = Case((7, 2, 1000, 500), (3, 2, 2, 2), stride=(100, 50), bias=True, policy={"precision": "direct"})


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("forward", SPARSE),
        ("forward", replace(SPARSE, layout="channels_last", relu=True)),
        ("forward", Case((13, 32, 56, 56), (32, 32, 3, 3), padding=1)),
        ("dgrad", Case((13, 16, 40, 40), (64, 16, 1, 1), bias=True)),
    ],
)
def test_large_batch_called_again_over_tcp(clients, op, case):
    for seed in range(3):
        case.check(clients["tcp"], op, case.operands(seed))
