"""python -m benchmarks [NAME [OPTIONS]]: one benchmark, or all that this machine can run."""

import subprocess
import sys
from importlib import import_module

NAMES = (
    "wire",
    "overhead",
    "scaling",
    "device",
    "cold",
    "cpu",
    "network",
    "served",
    "traffic",
    "ready",
    "filters",
    "imaging",
    "jobs",
    "embedded",
    "gpu_routes",
    "jsense",
)
_NEED_A_GPU = ("device", "cold", "network", "traffic", "ready", "filters", "embedded", "gpu_routes", "jsense")


def main(arguments: list[str]) -> None:
    if arguments:
        if arguments[0] not in (*NAMES, "chart"):
            print(f"name one of {', '.join(NAMES)} and chart, or none to run them all; each takes --help")
            sys.exit(arguments[0] not in ("-h", "--help"))
        import_module(f"benchmarks.{arguments[0]}").main(arguments[1:])
        return
    import torch

    for name in NAMES:
        if name in _NEED_A_GPU and not torch.cuda.is_available():
            print(f"\n{name} is skipped: it needs an NVIDIA GPU, and PyTorch built for CUDA", flush=True)
        else:
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
