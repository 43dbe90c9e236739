import gc
import time

import numpy as np
import pytest

from convserve.client import TensorNotFoundError, TooLargeError, connect
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.oracle import Case, assert_close, random_array
from tests.support.servers import eventually


@pytest.mark.parametrize("dtype", ["bfloat16", "complex128", "int8", "int32"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (700, 900)])
def test_put_then_fetch_is_exact(client, dtype, shape):
    array = np.asarray(random_array(np.random.default_rng(0), shape, dtype))
    with client.put(array) as resident:
        assert (resident.shape, resident.dtype, resident.nbytes) == (shape, array.dtype, array.nbytes)
        np.testing.assert_array_equal(resident.numpy(), array, strict=True)
        np.testing.assert_array_equal(np.asarray(resident), array)


def test_results_stay_on_the_server_between_layers(client):
    case = Case((2, 4, 9, 9), (4, 4, 3, 3), padding=1)
    x, w, dy = case.operands()
    bias = np.arange(4, dtype="f4")
    weights = client.put(w)
    hidden = client.forward(x, weights, client.put(bias), padding=1, keep=True)
    first = case.expected("forward", x, w, dy, bias)
    assert_close(client.forward(hidden, weights, padding=1), case.expected("forward", first, w, dy), "float32")
    dx, dw, _ = client.backward(client.put(dy), hidden, weights, padding=1, keep=True)
    assert_close(dx.numpy(), case.expected("dgrad", first, w, dy), "float32")
    assert_close(dw.numpy(), case.expected("wgrad", first, w, dy), "float32")


def test_freed_tensor_is_gone_and_ids_are_long_and_secret(client):
    first, second = client.put(np.ones((1, 1, 3))), client.put(np.ones((1, 1, 3)))
    assert sum(a != b for a, b in zip(first.id, second.id, strict=True)) >= 16
    assert first.id not in repr(first)
    first.free()
    first.free()
    for use in (first.numpy, lambda: client.forward(second, first)):
        with pytest.raises(TensorNotFoundError, match="freed"):
            use()


@pytest.mark.slow
def test_lease_lasts_while_the_object_lives(start_server, stub_for):
    server = start_server(lease_seconds=1.5)
    held = server.client.put(np.arange(4.0))
    stub = stub_for(server)
    unrenewed = stub.Put(pb.PutRequest(tensor={"dtype": pb.DTYPE_INT8, "shape": [1], "values": [7]})).result
    assert unrenewed.lease_seconds == 1.5
    both = server.client.info().resident_bytes
    eventually(lambda: server.client.info().resident_bytes < both)
    time.sleep(1.5)
    assert list(stub.Renew(pb.RenewRequest(ids=[held.id, unrenewed.id])).unknown_ids) == [unrenewed.id]
    assert held.numpy().tolist() == [0, 1, 2, 3]


def test_collected_tensors_and_closed_clients_release_the_budget(start_server):
    server = start_server(resident_bytes=10_000)
    client, block = server.client, np.ones((1, 1, 1000), "f4")
    held = [client.put(block), client.put(block)]
    for exceed in (lambda: client.put(block), lambda: client.forward(block, block[..., :1], keep=True)):
        with pytest.raises(TooLargeError, match="resident_bytes limit"):
            exceed()
    np.testing.assert_array_equal(held.pop().numpy(), block)
    gc.collect()
    eventually(lambda: client.info().resident_bytes == 4000)
    with connect(server.address) as other:
        kept = other.put(block)
        assert server.metric("convserve_resident_bytes") == 2 * kept.nbytes
    assert client.info().resident_bytes == 4000


def test_backward_that_cannot_keep_every_gradient_keeps_none(start_server):
    client = start_server(resident_bytes=4600).client
    x = np.ones((1, 1, 1000), "f4")
    with pytest.raises(TooLargeError):
        client.backward(x, x, x[..., :1], keep=True)
    assert client.info().resident_bytes == 0
