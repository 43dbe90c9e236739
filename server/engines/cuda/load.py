"""A GPU's utilisation and memory in use, from NVML."""

from contextlib import suppress
from typing import Any
from uuid import UUID

import pynvml

from convserve.server.engines.device import Load


class LoadReader:
    """Finds the GPU by UUID, since CUDA_VISIBLE_DEVICES renumbers CUDA's devices and not NVML's."""

    def __init__(self, device: UUID) -> None:
        self._uuid = device
        self._handle: Any = None

    def read(self) -> Load:
        utilisation = used_bytes = None
        # A container may lack the library, and a MIG instance reports no utilisation.
        with suppress(pynvml.NVMLError):
            self._handle = self._handle or self._find()
            used_bytes = pynvml.nvmlDeviceGetMemoryInfo(self._handle).used
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        return Load(utilisation, used_bytes)

    def _find(self) -> Any:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self._uuid}")
        except pynvml.NVMLError:
            return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{self._uuid}")
