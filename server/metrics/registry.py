"""What the processes count. `exposition` shows it to Prometheus. Every label has a fixed set of values."""

import math
from collections.abc import Sequence

from convserve.core.errors import ERRORS
from convserve.server.metrics.heartbeat import Recorder
from convserve.server.metrics.shared_counters import Histogram, Ledger

OPS = (
    *("forward", "dgrad", "wgrad", "backward", "conv_transpose", "softmax", "put", "fetch"),
    *("free", "renew", "tune", "info", "attach", "unknown"),
    *("submit_job", "get_job", "list_jobs", "fetch_results", "cancel_job", "delete_job"),
    *("put_program", "get_program", "list_programs", "remove_program", "run_program", "model_infer", "model_metadata"),
)
_CODES = sorted({"OK", *(kind.code for kind in ERRORS)})
ENDINGS = ("device_fault", "crash", "hang", "killed", "failed_start")


class DeviceMetrics:
    """Of one device, and written by its worker. The supervisor holds them, so counters outlast a worker."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.ledger = ledger = Ledger(1, descriptor)
        self.recorder = Recorder(ledger)
        self.cache_hits, self.cache_misses, self.tunings, self.plans_built, self.operations = ledger.tallies(5)
        self.allocations, self.shortages, self.state_failures, self.program_builds = ledger.tallies(4)
        self.queue, self.transfer, self.compute, self.tuning = (Histogram(ledger) for _ in range(4))
        self._levels = ledger.tallies(6)
        self.allocated_bytes, self.resident_bytes, self.resident_tensors, self.program_bytes = self._levels[:4]
        self.cache_entries, self.up = self._levels[4:]
        # NaN while they are unknown.
        self.utilisation, self.used_bytes = ledger.tallies(2)
        # The supervisor writes these, and `up`.
        self.endings = dict(zip(ENDINGS, ledger.tallies(len(ENDINGS)), strict=True))
        self.facts = ledger.text(4096)

    def vacate(self) -> None:
        """While the device has no worker."""
        for level in self._levels:
            level.set(0)
        for reading in (self.utilisation, self.used_bytes):
            reading.set(math.nan)


class Metrics:
    """Of the whole server. Each front end has a row, and the clerk the last."""

    def __init__(self, rows: int, devices: Sequence[int]) -> None:
        self._ledger = ledger = Ledger(rows)
        self.devices = {device: DeviceMetrics() for device in devices}
        self.requests = {op: dict(zip(_CODES, ledger.tallies(len(_CODES)), strict=True)) for op in OPS}
        self.durations = {op: Histogram(ledger) for op in OPS}
        self.failures = {kind.reason: ledger.tally() for kind in ERRORS}
        self.received_bytes, self.sent_bytes, self.inflight_bytes, self.shared_bytes = ledger.tallies(4)
        self.queued = {device: ledger.tally() for device in devices}
        self.batch_queued = {device: ledger.tally() for device in devices}
        self.jobs = {state: ledger.tally() for state in ("uploading", "running", "done", "cancelled", "failed")}
        self.job_items = {outcome: ledger.tally() for outcome in ("succeeded", "failed")}
        self.pending_items, self.job_bytes, self.job_storage_failures = ledger.tallies(3)
        # It changes when a job gains items, which wakes the clerk.
        self.job_news = ledger.tally()
        self.pulses, self.monitor_pulse = ledger.numbers(rows), ledger.numbers(1)
        # The supervisor writes these. The process ids are of each row, each worker and then the monitor.
        self.serving, self.frontend_restarts, self.dropped_log_lines = ledger.tallies(3)
        self.pids = ledger.numbers(rows + len(devices) + 1)

    @property
    def row(self) -> int:
        return self._ledger.row

    def take_row(self, row: int) -> None:
        """What the row's last process held has gone with it."""
        self._ledger.row = row
        for level in (self.inflight_bytes, self.shared_bytes, *self.queued.values(), *self.batch_queued.values()):
            level.set(0)

    def resident_bytes(self) -> int:
        return int(sum(device.resident_bytes.total() for device in self.devices.values()))

    def restarts(self) -> int:
        return int(sum(count.total() for device in self.devices.values() for count in device.endings.values()))
