"""Clients that take a chosen transport."""

import copy
import subprocess
import sys

import numpy as np

from convserve.client import connect
from convserve.client.transport.tcp import TcpTransport

TRANSPORTS = ("grpc", "tcp", "shared")
# As Stats and the metrics name them.
NAMES = {"grpc": "grpc", "tcp": "tcp", "shared": "shared_memory"}
# A call gets its handle, is run by it, and is recorded. The next is a replay.
CALLS_BEFORE_A_REPLAY = 3


def keywords_for(transport):
    return {"shared_memory": transport == "shared", "tcp_lanes": transport == "tcp"}


def connect_by(transport, address, **more):
    """Over TCP, its lanes are open already, so that its first call takes one."""
    client = connect(address, **keywords_for(transport), **more)
    if transport == "tcp":
        open_lanes(client)
    return client


def tcp_transports(client):
    transports = (each for server in client._pool.servers for each in server.connection._transports)
    return [each for each in transports if isinstance(each, TcpTransport)]


def open_lanes(client, small=1, large=1):
    for transport in tcp_transports(client):
        for is_large in [False] * small + [True] * large:
            transport.open_lane(is_large)


def replaying(client, max_bytes):
    """Makes each call of up to that size come after others of its kind with zeros, so that it is a direct replay."""
    (server,) = client._pool.servers
    run = server.connection.run

    def run_after_others(call, deadline):
        if not (call.keep or call.wants_stats or call.overwrites_operand or call.prepared.tensor_bytes > max_bytes):
            earlier = copy.copy(call)
            earlier.arrays = [np.zeros_like(array) for array in call.arrays]
            earlier.downloads = [type(each)(each.spec, None) for each in call.downloads]
            for _ in range(CALLS_BEFORE_A_REPLAY):
                run(earlier, deadline)
        run(call, deadline)

    server.connection.run = run_after_others
    return client


def run_against(server, transport, program):
    """In a process of its own, with no PyTorch to slow its forks and no pytest to catch its signals."""
    prelude = f"""
import os, random, signal, threading
import numpy as np
from convserve.client import connect
c, w = connect({server.address!r}, timeout=20, **{keywords_for(transport)}), np.ones((4, 4, 1, 1), "f4")
def call(size):
    assert abs(c.forward(np.ones((1, 4, size, size), "f4"), w) - 4).max() < 1e-3
call(8), call(200)
"""
    subprocess.run([sys.executable, "-P", "-c", prelude + program], check=True, timeout=120)
