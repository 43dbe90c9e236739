"""A KeyboardInterrupt at any moment of a call leaves the client right."""

import itertools
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from tests.support.transports import connect_by, run_against

FILES = ("_lane.py", "handles.py", "direct_socket.py", "tcp_socket.py", "framing.py", "waiting.py")
W = np.ones((1, 1, 1), "f4")


@contextmanager
def interrupted_at(line_number):
    """Gives a list, which holds True once the interrupt has happened."""
    lines, happened = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(FILES) or frame.f_code.co_name == "_close_all":
            return None
        if event == "line" and next(lines) == line_number:
            happened.append(True)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield happened
    finally:
        sys.settrace(None)


def check(client, value, length=16):
    # A stale result that starts with zeros would read as a successful answer.
    x = np.full((1, 1, length), value, "f4")
    x[..., :4] = 0
    np.testing.assert_array_equal(client.forward(x, W, precision="direct", tuning="off"), x)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "shared"])
def test_calls_after_an_interrupt_are_right(server, transport):
    for line_number in itertools.count():
        with connect_by(transport, server.address, timeout=20) as client:
            # Over TCP, the later calls need a handle. Through shared memory, the first call gets a descriptor.
            if transport == "tcp":
                check(client, 0)
            with interrupted_at(line_number) as happened:
                check(client, 1, 20)
                check(client, 2, 20)
            # The larger ones need new shared memory.
            for value, length in enumerate((16, 16, 16, 2**18, 2**18, 2**18), 3):
                check(client, value, length)
        if not happened:
            break
    assert line_number > 100


@pytest.mark.every_transport
@pytest.mark.slow
def test_client_works_after_ctrl_c_at_any_moment(server, transport):
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)
random.seed(0)
for turn in range(100):
    try:
        threading.Timer(random.uniform(0.002, 0.02), os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(10_000):
            call(200 if turn % 2 else 8)
    except KeyboardInterrupt:
        call(200), call(8)
"""
    run_against(server, transport, program)
