"""Puts each engine together from its device and its kernel providers. No other module names a concrete one."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from convserve.core.extras import install_command
from convserve.server.engines.base import EngineUnavailableError, Traits
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache


def _open_cudnn(ordinal: int, cache: KernelCache) -> Engine:
    try:
        from convserve.server.engines.cuda.device import CudaDevice
        from convserve.server.engines.cudnn.provider import CudnnProvider
        from convserve.server.engines.cufft.provider import CufftProvider
        from convserve.server.engines.direct.provider import DirectProvider
    except ImportError as error:
        raise EngineUnavailableError(
            f"the Python package {error.name!r} is missing. For an NVIDIA GPU, run {install_command('cuda')}"
        ) from error
    device = CudaDevice(ordinal, cache)
    cudnn, cufft = CudnnProvider(device, cache), CufftProvider(device)
    return Engine(
        device, [cudnn, cufft, DirectProvider(device)], replace(cudnn.traits, has_fft_route=cufft.is_installed)
    )


def _open_miopen(ordinal: int, cache: KernelCache) -> Engine:
    try:
        from convserve.server.engines.hip.device import HipDevice
        from convserve.server.engines.miopen.provider import MiopenProvider
    except ImportError as error:
        raise EngineUnavailableError(
            f"the Python package {error.name!r} is missing. For an AMD GPU, install ROCm with MIOpen, "
            f"and run {install_command('rocm')}"
        ) from error
    host = _open_cpu(ordinal, cache)
    with ExitStack() as cleanup:
        device = cleanup.enter_context(closing(HipDevice(ordinal, host.device)))
        miopen = cleanup.enter_context(closing(MiopenProvider(device, cache, host)))
        engine = Engine(device, [miopen], miopen.traits)
        cleanup.pop_all()
    return engine


def _open_cpu(ordinal: int, cache: KernelCache) -> Engine:
    from convserve.server.engines.cpu.device import CpuDevice
    from convserve.server.engines.cpu.provider import NumpyProvider

    return Engine(CpuDevice(), [NumpyProvider()], Traits())


# In the order that "auto" tries them.
_OPENERS: dict[str, Callable[[int, KernelCache], Engine]] = {
    "cudnn": _open_cudnn,
    "miopen": _open_miopen,
    "cpu": _open_cpu,
}

ENGINE_CHOICES = ("auto", *_OPENERS)


def open_engine(choice: str, ordinal: int, cache: KernelCache | None = None) -> tuple[Engine, str]:
    """Returns the engine, and the reason why it was chosen."""
    refusals = []
    for name in _OPENERS if choice == "auto" else (choice,):
        try:
            engine = _OPENERS[name](ordinal, cache or KernelCache())
        except EngineUnavailableError as error:
            refusals.append(f"{name} is unusable: {error}")
        else:
            return engine, "; ".join(refusals) or ("a GPU is usable" if choice == "auto" else "it was asked for")
    raise EngineUnavailableError(f"{'; '.join(refusals)}. To run without a GPU, use --engine cpu.")
