"""Requests that share one cached `PreparedRequest` do not see each other's tensors or options."""

import numpy as np
import pytest

from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.frames import inline
from tests.support.oracle import Case, assert_close

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3))


@pytest.mark.every_transport
def test_calls_that_differ_only_in_their_tensors_and_stats(client):
    x, w, dy = CASE.operands()
    stats = []
    with client.put(w) as first, client.put(-2 * w) as second:
        for on_stats in (None, stats.append, None, stats.append):
            for given, scale in ((first, 1), (second, -2), (3 * w, 3)):
                y = client.forward(x, given, on_stats=on_stats)
                assert_close(y, CASE.expected("forward", x, scale * w, dy), "float32")
    assert [bool(each.algorithm and each.compute_seconds) for each in stats] == [True] * 6


def test_unary_calls_that_differ_only_in_their_elements(stub):
    x, w, dy = CASE.operands()
    for scale in (1, -2):
        result = stub.Forward(pb.ForwardRequest(x=inline(scale * x), w=inline(w))).result
        y = np.frombuffer(result.data, "f4").reshape(result.shape)
        assert_close(y, CASE.expected("forward", scale * x, w, dy), "float32")
