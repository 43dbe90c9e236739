"""The only place that names a concrete engine."""

from collections.abc import Callable

from convserve.core.extras import install_command
from convserve.server.engines.base import Engine, EngineUnavailableError
from convserve.server.engines.kernel_cache import KernelStore


def _open_cudnn(device: int, store: KernelStore) -> Engine:
    try:
        from convserve.server.engines.cudnn.engine import CudnnEngine
    except ImportError as error:
        raise EngineUnavailableError(
            f"the Python package {error.name!r} is missing. For an NVIDIA GPU, run {install_command('cuda')}"
        ) from error
    return CudnnEngine(device, store)


def _open_miopen(device: int, store: KernelStore) -> Engine:
    try:
        from convserve.server.engines.miopen.engine import MiopenEngine
    except ImportError as error:
        raise EngineUnavailableError(
            f"the Python package {error.name!r} is missing. For an AMD GPU, install ROCm with MIOpen, "
            f"and run {install_command('rocm')}"
        ) from error
    return MiopenEngine(device, store, host=_open_cpu(device, store))


def _open_cpu(device: int, store: KernelStore) -> Engine:
    from convserve.server.engines.cpu.engine import CpuEngine

    return CpuEngine()


# In the order that "auto" tries them.
_OPENERS: dict[str, Callable[[int, KernelStore], Engine]] = {
    "cudnn": _open_cudnn,
    "miopen": _open_miopen,
    "cpu": _open_cpu,
}

ENGINE_CHOICES = ("auto", *_OPENERS)


def open_engine(choice: str, device: int, store: KernelStore | None = None) -> tuple[Engine, str]:
    """The engine, and why it is that one."""
    refusals = []
    for name in _OPENERS if choice == "auto" else (choice,):
        try:
            engine = _OPENERS[name](device, store or KernelStore())
        except EngineUnavailableError as error:
            refusals.append(f"{name} is unusable: {error}")
        else:
            return engine, "; ".join(refusals) or ("a GPU is usable" if choice == "auto" else "it was asked for")
    raise EngineUnavailableError(f"{'; '.join(refusals)}. To run without a GPU, use --engine cpu.")
