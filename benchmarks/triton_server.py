"""Triton Inference Server on loopback, with the convolution or ResNet-50 on its Python backend, in several ways."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_START_SECONDS = 180


class Model(NamedTuple):
    instances: int = 1
    # Triton itself then brings the result back from the GPU.
    on_gpu: bool = False
    max_batch: int = 0
    is_network: bool = False


FOR_LATENCY = {"single": Model(), "single_gpu": Model(on_gpu=True)}
FOR_THROUGHPUT = {"four": Model(4), "four_gpu": Model(4, on_gpu=True), "batching": Model(2, max_batch=16)}
FOR_NETWORK = dict.fromkeys(("channels_first", "channels_last"), Model(is_network=True))
FOR_TRAFFIC = {name: Model(count, max_batch=32, is_network=True) for name, count in (("one", 1), ("three", 3))}


@contextmanager
def running(root: Path, weights: Path, models: dict[str, Model], dtype: str) -> Iterator[str]:
    """Gives its address. `root` holds bin/tritonserver and backends/python."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        for name, model in models.items():
            _write_model(Path(folder, name), model, dtype)
        command = [
            str(root / "bin" / "tritonserver"),
            f"--model-repository={folder}",
            f"--backend-directory={root / 'backends'}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            *(f"--allow-{service}=false" for service in ("http", "metrics")),
            "--disable-auto-complete-config",
            f"--model-load-thread-count={len(models)}",
            "--exit-timeout-secs=5",
            f"--backend-config=python,stub-timeout-seconds={_START_SECONDS}",
            f"--backend-config=python,shm-default-byte-size={_pool_bytes(models)}",
        ]
        with subprocess.Popen(command, env=_environment(weights), stdout=log, stderr=log) as process:
            try:
                if not _became_ready(process, port):
                    log.seek(0)
                    sys.exit("Triton did not start:\n" + "".join(line for line in log if line[0] not in "|+\n"))
                yield f"127.0.0.1:{port}"
            finally:
                process.terminate()


def version(address: str) -> str:
    import tritonclient.grpc as triton

    with triton.InferenceServerClient(address) as client:
        return str(client.get_server_metadata().version)


def _write_model(folder: Path, model: Model, dtype: str) -> None:
    (folder / "1").mkdir(parents=True)
    network = "triton_batched.py" if model.max_batch else "triton_network.py"
    source = network if model.is_network else "triton_model.py"
    shutil.copy(Path(__file__).with_name(source), folder / "1" / "model.py")
    x, y = (
        f"data_type: TYPE_{dtype.replace('float', 'FP')} dims: [{'' if model.max_batch else '-1, '}{dims}]"
        for dims in (("3, -1, -1", "1000") if model.is_network else ("64, -1, -1",) * 2)
    )
    lines = (
        f'backend: "python" max_batch_size: {model.max_batch}',
        f'input {{ name: "x" {x} }} output {{ name: "y" {y} }}',
        f"instance_group {{ count: {model.instances} kind: {'KIND_GPU' if model.on_gpu else 'KIND_CPU'} }}",
        "dynamic_batching {}" if model.max_batch else "",
    )
    (folder / "config.pbtxt").write_text("\n".join(lines))


def _pool_bytes(models: dict[str, Model]) -> int:
    """Enough that a pool need not grow during a run, where there is room."""
    instances = sum(model.instances for model in models.values())
    return min(2**27, shutil.disk_usage("/dev/shm").free // 2 // instances)


def _environment(weights: Path) -> dict[str, str]:
    """The backend needs this Python's shared library, and finds the standard library through PATH."""
    libraries = (sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib", os.environ.get("LD_LIBRARY_PATH"))
    packages = [entry for entry in sys.path if entry.endswith("-packages")]
    return {
        **os.environ,
        "PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", ""))),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "BENCHMARK_PACKAGES": json.dumps([*packages, str(Path(__file__).parents[1])]),
        "BENCHMARK_WEIGHTS": str(weights),
    }


def _became_ready(process: "subprocess.Popen[bytes]", port: int) -> bool:
    """It listens once every model has loaded, and exits if one cannot."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True
        time.sleep(0.1)
    return False
