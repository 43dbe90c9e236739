"""The CPU engine over TCP against servers that only echo, and the processor time of an idle server."""

import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy as np
import psutil

from benchmarks import report, servers, timing, wire
from benchmarks.callers import GRPC, NO_LIMITS, SHARED, TCP, Convserve
from convserve.client import Client
from convserve.core.dtypes import Array

_TINY_X, _TINY_W = (1, 8, 8, 8), (8, 8, 3, 3)
_LARGE_ELEMENTS = 32 * 64 * 56 * 56 // 2
_IDLE_SECONDS = 5.0


def main(arguments: list[str]) -> None:
    parser = report.options("overhead", __doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each latency")
    given, rng = parser.parse_args(arguments), np.random.default_rng(0)
    x, w, y = wire.operands_of(_TINY_X, rng.standard_normal(_TINY_W, np.float32))
    large, rows = rng.standard_normal(_LARGE_ELEMENTS, np.float32), []
    with servers.convserve(engine="cpu") as server, _echo(_serve_grpc) as port, _echo(_serve_socket) as plain_port:
        ours = Convserve(server.address)
        with grpc.insecure_channel(f"127.0.0.1:{port}", NO_LIMITS) as channel:
            echo: Any = channel.unary_unary("/echo/Echo")
            floor = {"floor": lambda: np.frombuffer(echo(y.tobytes()), y.dtype).reshape(y.shape)}
            for transport in (TCP, GRPC):
                with ours.open(x, w, transport) as call:
                    times = timing.median_milliseconds({"ours": call, **floor}, y, given.seconds)
                rows.append(["a tiny convolution", transport, times["ours"], "a grpcio echo", times["floor"]])
        with socket.create_connection(("127.0.0.1", plain_port)) as plain:
            for transport in (TCP, GRPC):
                with ours.connect(transport) as client:
                    calls = {"ours": partial(_put_and_fetch, client, large), "floor": partial(_ask, plain, large)}
                    times = timing.median_milliseconds(calls, large, given.seconds)
                rows.append(["12.8 MB put and fetch", transport, times["ours"], "a socket's echo", times["floor"]])
        with ours.open(x, w, TCP), ours.open(x, w, SHARED), ours.connect(GRPC) as client:
            info = client.info()
            idle = _idle_share(server)
    machine = report.machine(info.device, info.versions.items())
    rows = [[*row, row[2] / row[4]] for row in rows]  # type: ignore[operator]
    headings = ("case", "transport", "convserve", "floor", "its time", "times the floor")
    report.print_table(f"Median milliseconds. {machine}", headings, rows)
    print(f"\nIdle, with lanes open: {100 * idle:.2f}% of one core, in all its processes")
    report.save(given.json, {"machine": machine, "rows": rows, "idle_share": idle})


def _put_and_fetch(client: Client, array: Array) -> Array:
    # The tensor is freed in the background, once it has been dropped.
    return client.put(array).numpy()


def _ask(connection: socket.socket, array: Array) -> Array:
    answer = np.empty_like(array)
    connection.sendall(array.data)
    connection.recv_into(answer.data, answer.nbytes, socket.MSG_WAITALL)
    return answer


def _idle_share(server: servers.Running) -> float:
    processes = [psutil.Process(pid) for pid in server.processes()]
    time.sleep(2)
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(_IDLE_SECONDS)
    return (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / _IDLE_SECONDS


@contextmanager
def _echo(serve: Callable[[Connection], None]) -> Iterator[int]:
    """Gives the port of a server in another process."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.terminate()


def _serve_grpc(parent: Connection) -> None:
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(lambda data, context: data)
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("echo", {"Echo": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    server.wait_for_termination()


def _serve_socket(parent: Connection) -> None:
    buffer = bytearray(4 * _LARGE_ELEMENTS)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        parent.send(listener.getsockname()[1])
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL):
            connection.sendall(buffer)
