"""Turns the device events around a run into times."""

from collections import deque
from typing import Any

from convserve.server.engines.device import Device
from convserve.server.metrics.registry import DeviceMetrics

# Before the uploads, before the algorithm, after it, and after the download.
Events = tuple[Any, Any, Any, Any]
# A device keeps only its latest events valid.
_MAX_UNREAD = 8


class EventTimer:
    def __init__(self, device: Device, metrics: DeviceMetrics) -> None:
        self._device = device
        self._metrics = metrics
        self._unread: deque[Events] = deque(maxlen=_MAX_UNREAD)

    def read(self, events: Events) -> tuple[float, float]:
        """Returns the seconds of transfer and of compute."""
        (start, uploaded, computed, end), between = events, self._device.seconds_between
        transfer, compute = between(computed, end) + between(start, uploaded), between(uploaded, computed)
        self._metrics.transfer.observe(transfer)
        self._metrics.compute.observe(compute)
        return transfer, compute

    def read_later(self, events: Events) -> tuple[float, float]:
        """Puts the reading off until after the reply. Only the metrics get the times; this returns zeros."""
        self._unread.append(events)
        return 0.0, 0.0

    def read_all(self) -> None:
        while self._unread:
            self.read(self._unread.popleft())
