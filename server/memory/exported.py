"""Device memory that one client maps too. It never comes from the pool, whose blocks pass from client to client."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from convserve.server.engines.device import SharedDevice
from convserve.server.memory.resident import ResidentTensors


class ExportedMemory:
    def __init__(
        self, device: SharedDevice, tensors: ResidentTensors, nbytes: int, hand_over: Callable[[int], object]
    ) -> None:
        """`hand_over` is lent the descriptor by which the client maps the memory."""
        self.nbytes = nbytes
        with ExitStack() as cleanup:
            cleanup.enter_context(tensors.charged(nbytes))
            self.address, descriptor = device.allocate_exported(nbytes, cleanup)
            try:
                cleanup.callback(device.synchronize)
                # The driver may hand out pages that this process has freed, with other clients' tensors in them.
                device.fill(self.address, 0, nbytes)
                device.synchronize()
                hand_over(descriptor)
            finally:
                os.close(descriptor)
            self.close = cleanup.pop_all().close
