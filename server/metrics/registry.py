"""Declares each metric that a process counts, with its name and description. Every label has a fixed set of values."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from convserve.core.errors import ERRORS
from convserve.server.metrics.heartbeat import WorkerHeartbeat
from convserve.server.metrics.programs import ProgramMetrics
from convserve.server.metrics.shared_counters import (
    SECONDS_BUCKETS,
    SIZE_BUCKETS,
    CounterBlock,
    SharedCounter,
    SharedHistogram,
    SharedText,
)

_Label = TypeVar("_Label", bound=Hashable)
Kind = Literal["counter", "gauge", "histogram"]

OPS = (
    *("forward", "dgrad", "wgrad", "backward", "conv_transpose", "softmax", "put", "fetch"),
    *("free", "renew", "tune", "info", "attach", "unknown"),
    *("submit_job", "get_job", "list_jobs", "fetch_results", "cancel_job", "delete_job", "list_items"),
    *("put_program", "get_program", "list_programs", "remove_program", "run_program", "model_infer", "model_metadata"),
)
_CODES = sorted({"OK", *(kind.code for kind in ERRORS)})
CUDA_IPC = "cuda_ipc"
ROUTES = ("grpc", "shared_memory", "shared_memory_direct", "tcp", "tcp_direct", CUDA_IPC, f"{CUDA_IPC}_direct")
EXIT_KINDS = ("device_fault", "crash", "hang", "killed", "failed_start")


class Family(NamedTuple):
    """One metric, as Prometheus shows it."""

    kind: Kind
    # Without the prefix convserve_.
    name: str
    description: str
    labels: tuple[str, ...]
    # By their labels' values: numbers, shared counters or shared histograms.
    samples: Mapping[tuple[Any, ...], Any]


class _Registry:
    """Each method makes a metric in shared memory, and lists it for the metrics page."""

    def __init__(self, block: CounterBlock) -> None:
        self.block = block
        self.families: list[Family] = []

    def _counter(self, name: str, description: str, kind: Kind = "counter") -> SharedCounter:
        counter = SharedCounter(self.block)
        self.families.append(Family(kind, name, description, (), {(): counter}))
        return counter

    def _gauge(self, name: str, description: str) -> SharedCounter:
        return self._counter(name, description, "gauge")

    def _histogram(self, name: str, description: str, buckets: Sequence[float] = SECONDS_BUCKETS) -> SharedHistogram:
        histogram = SharedHistogram(self.block, buckets)
        self.families.append(Family("histogram", name, description, (), {(): histogram}))
        return histogram

    def _by_label(
        self, kind: Kind, name: str, description: str, label: str, values: Iterable[_Label]
    ) -> dict[_Label, Any]:
        samples = {value: (SharedHistogram if kind == "histogram" else SharedCounter)(self.block) for value in values}
        self.families.append(Family(kind, name, description, (label,), {(key,): each for key, each in samples.items()}))
        return samples


class DeviceMetrics(_Registry):
    """The metrics that one device's worker writes. The supervisor holds them, so counters outlast a worker."""

    def __init__(self, descriptor: int | None = None) -> None:
        super().__init__(CounterBlock(1, descriptor))
        counter, gauge, histogram = self._counter, self._gauge, self._histogram
        self.heartbeat = WorkerHeartbeat(self.block)
        self.cache_hits = counter("algo_cache_hits", "Problems whose algorithm was cached")
        self.cache_misses = counter("algo_cache_misses", "Problems that waited for an algorithm to be chosen")
        self.tunings = counter("tunings", "Finished searches for the fastest algorithm")
        self.plans_built = counter("plans_built", "Plans built for serving")
        self.replays = counter("replays", "Calls that were replayed from a recording, with no planning")
        self.program_builds = counter("program_builds", "Times that a program was made ready for a set of input shapes")
        self.operations = counter("flops", "Arithmetic operations served, counted as sums of products")
        self.allocations = counter("device_allocations", "Blocks of memory taken from the driver")
        self.shortages = counter("device_memory_shortages", "Times that a task found the device out of memory")
        self.state_failures = counter(
            "state_write_failures", "Cache entries that could not be written to the state folder"
        )
        self.cache_entries = gauge("algo_cache_entries", "Entries in the state folder when the worker last looked")
        self.allocated_bytes = gauge("device_allocated_bytes", "Device memory held for tensors, pools and workspace")
        self.resident_bytes = gauge("resident_bytes", "What resident tensors count against their budget")
        self.resident_tensors = gauge("resident_tensors", "Resident tensors")
        self.program_bytes = gauge("program_allocated_bytes", "Device memory held for programs: weights and buffers")
        self.utilisation = gauge(
            "device_utilization_ratio", "The share of time that the device is busy, for any process"
        )
        self.used_bytes = gauge("device_used_bytes", "Device memory in use, by any process")
        self.queue = histogram("queue_duration_seconds", "Waiting for the device, apart from tuning")
        self.transfer = histogram("transfer_duration_seconds", "Copying between the host and the device")
        self.compute = histogram("compute_duration_seconds", "Running an algorithm")
        self.tuning = histogram("tuning_duration_seconds", "Choosing an algorithm")
        self.batch_size = histogram(
            "program_batch_size", "Samples in each run of a program, without padding", SIZE_BUCKETS
        )
        self.untuned_programs = gauge("program_untuned_shapes", "Shapes of programs that are in use and await tuning")
        self.background_seconds = counter(
            "background_seconds", "Time spent on tuning and on preparing programs that no call waited for"
        )
        # The supervisor writes the rest.
        self.up = gauge("worker_up", "Whether the device has a worker that takes tasks")
        self.exits = self._by_label("counter", "worker_restarts", "Workers that ended, by cause", "cause", EXIT_KINDS)
        # The latest worker's `WorkerInfo`, as JSON.
        self.worker_info = SharedText(self.block, 4096)

    def reset_gauges(self) -> None:
        """Called while the device has no worker."""
        for family in self.families:
            if family.kind == "gauge":
                for gauge in family.samples.values():
                    gauge.set(0)
        # The metrics page leaves out a NaN.
        self.utilisation.set(math.nan)
        self.used_bytes.set(math.nan)


class RequestMetrics(_Registry):
    """The metrics of requests. Each front end has a row, then the job scheduler, and then each worker."""

    def __init__(self, frontends: int, devices: Sequence[int], descriptor: int | None = None) -> None:
        super().__init__(CounterBlock(frontends + 1 + len(devices), descriptor))
        block, by_label = self.block, self._by_label
        self.row_of_worker = {device: row for row, device in enumerate(devices, frontends + 1)}.__getitem__
        # `prometheus.py` shows only the statuses that have occurred.
        self.requests = {op: {code: SharedCounter(block) for code in _CODES} for op in OPS}
        reasons = dict.fromkeys(kind.reason for kind in ERRORS)
        self.failures = by_label("counter", "request_failures", "Failed requests, by reason", "reason", reasons)
        self.durations = by_label(
            "histogram", "request_duration_seconds", "From a request's arrival until its reply is sent", "op", OPS
        )
        self.received_bytes, self.sent_bytes = by_label(
            "counter", "tensor_bytes", "Operands and results of successful requests", "direction", ("received", "sent")
        ).values()
        self.queued = by_label("gauge", "queue_depth", "Tasks that wait for the device, or run", "device", devices)
        self.routes = by_label(
            "counter", "tensor_requests", "Successful requests with tensors, by how they came", "route", ROUTES
        )
        self.programs = ProgramMetrics(block, _CODES)

    def count_tensors(self, route: str | None, received_bytes: int, sent_bytes: int) -> None:
        """For a request that has succeeded. A job's item has no route."""
        self.received_bytes.add(received_bytes)
        self.sent_bytes.add(sent_bytes)
        if route:
            self.routes[route].add(1)


class ServerMetrics(RequestMetrics):
    """The metrics of the whole server."""

    def __init__(self, frontends: int, devices: Sequence[int]) -> None:
        super().__init__(frontends, devices)
        block, counter, gauge, by_label = self.block, self._counter, self._gauge, self._by_label
        rows = frontends + 1
        self.devices = {device: DeviceMetrics() for device in devices}
        self.job_tasks_queued = {device: SharedCounter(block) for device in devices}
        self.inflight_bytes = gauge("inflight_bytes", "Host memory held by requests in progress")
        self.shared_bytes = gauge("shared_bytes", "Host memory shared with clients")
        states = ("uploading", "running", "done", "cancelled", "failed")
        self.jobs = by_label("gauge", "jobs", "Stored jobs, by state", "state", states)
        self.job_items = by_label(
            "counter", "job_items", "Items of jobs that have finished", "outcome", ("succeeded", "failed")
        )
        self.pending_items = gauge("job_pending_items", "Items of jobs that are still to run")
        self.job_bytes = gauge("job_stored_bytes", "What all jobs count against their quotas")
        self.job_storage_failures = counter("job_storage_failures", "Times that the job folder held jobs up")
        # Raised when a job gains items, to wake the job scheduler.
        self.job_updates = SharedCounter(block)
        self.heartbeats = block.numbers(rows)
        self.monitor_heartbeat = block.numbers(1)
        # The supervisor writes the rest.
        self.serving = gauge("serving", "Whether health says SERVING")
        self.frontend_restarts = counter("frontend_restarts", "Front ends that ended")
        self.dropped_log_lines = counter("log_dropped_lines", "Log lines that standard error did not take")
        # The process of each row, and then the monitor.
        self.pids = block.numbers(rows + len(devices) + 1)

    @property
    def row(self) -> int:
        return self.block.row

    def take_row(self, row: int) -> None:
        """Makes `row` this process's. The buffers and tasks of the row's last process have gone with it."""
        self.block.row = row
        for gauge in (self.inflight_bytes, self.shared_bytes, *self.queued.values(), *self.job_tasks_queued.values()):
            gauge.set(0)

    def reset_worker(self, device: int) -> None:
        """Called while the device has no worker."""
        self.devices[device].reset_gauges()
        self.queued[device].clear_row(self.row_of_worker(device))

    def resident_bytes(self) -> int:
        return int(sum(device.resident_bytes.total() for device in self.devices.values()))

    def restarts(self) -> int:
        return int(sum(count.total() for device in self.devices.values() for count in device.exits.values()))
