"""What one would write without convserve: grpcio and PyTorch, with one protobuf message each way."""

import subprocess
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch
from google.protobuf.wrappers_pb2 import BytesValue

from benchmarks.callers import NO_LIMITS, PLAIN_METHOD

# PyTorch tunes again in each thread, so more would only lengthen the warm-up.
_THREADS = 4


@contextmanager
def running(weights: Path) -> Iterator[str]:
    """Gives its address."""
    command = [sys.executable, "-m", "benchmarks.plain_server", str(weights)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield f"127.0.0.1:{int(process.stdout.readline() if process.stdout else '')}"


def _serve(weights: Path) -> None:
    torch.backends.cudnn.benchmark = True
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    w = torch.from_numpy(np.load(weights)).to("cuda" if torch.cuda.is_available() else "cpu")

    def forward(request: BytesValue, context: Any) -> BytesValue:
        shape = tuple(map(int, dict(context.invocation_metadata())["shape"].split()))
        x = torch.frombuffer(request.value, dtype=w.dtype).reshape(shape).to(w.device)
        return BytesValue(value=torch.conv2d(x, w, padding=1).cpu().numpy().tobytes())

    _, service, method = PLAIN_METHOD.split("/")
    handler = grpc.unary_unary_rpc_method_handler(forward, BytesValue.FromString, BytesValue.SerializeToString)
    handlers = [grpc.method_handlers_generic_handler(service, {method: handler})]
    server = grpc.server(ThreadPoolExecutor(_THREADS), handlers, options=NO_LIMITS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(None).wait()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
