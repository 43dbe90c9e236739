"""A client works in both processes after a fork."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.oracle import Case, assert_close
from tests.support.transports import run_against

LARGE = Case((2, 3, 400, 300), (4, 3, 3, 3))


def check_in_child(client, w, expected):
    x = LARGE.operands()[0]
    assert client.info().engine
    assert_close(client.forward(x, w), expected, "float32")
    client.close()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.every_transport
@pytest.mark.slow
def test_forks_use_the_parents_client_and_tensors_while_its_threads_call(server, connect_to):
    x, w, dy = LARGE.operands()
    expected, stop = LARGE.expected("forward", x, w, dy), threading.Event()

    def keep_calling():
        while not stop.is_set():
            assert_close(client.forward(x, resident), expected, "float32")

    with connect_to(server, timeout=60) as client, ThreadPoolExecutor(2) as pool:
        resident = client.put(w)
        callers = [pool.submit(keep_calling) for _ in range(2)]
        fork = multiprocessing.get_context("fork")
        children = [
            fork.Process(target=check_in_child, args=(client, resident, expected), daemon=True) for _ in range(8)
        ]
        try:
            for child in children:
                time.sleep(0.05)
                child.start()
            for child in children:
                child.join(20)
        finally:
            stop.set()
        assert [child.exitcode for child in children] == [0] * 8
        assert [caller.result() for caller in callers] == [None, None]
        np.testing.assert_array_equal(resident.numpy(), w)


@pytest.mark.every_transport
@pytest.mark.slow
def test_forks_right_after_a_call_never_hang(server, transport):
    program = """
for _ in range(75):
    call(200)
    if not os.fork():
        signal.alarm(20)
        call(200)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    run_against(server, transport, program)


def test_closed_stream_leaves_no_grpc_call_for_a_forked_child_to_collect(server):
    """Collecting one takes its lock, which one of the parent's threads may have held at the fork."""
    program = """
import gc, grpc
gc.collect()
gc.disable()
readers = [thread for thread in threading.enumerate() if thread.name == "convserve-stream"]
c.close()
for reader in readers:
    reader.join()
assert readers and not [each for each in gc.get_objects() if isinstance(each, grpc.Call)]
"""
    run_against(server, "tcp", program)
