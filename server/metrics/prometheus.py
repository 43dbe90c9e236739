"""The page that Prometheus scrapes."""

import itertools
import json
import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from convserve.server.common import host
from convserve.server.common.config import Config
from convserve.server.metrics.registry import Metrics
from convserve.server.metrics.shared_counters import BUCKETS, Histogram, Tally

# By label values.
_Samples = Mapping[tuple[Any, ...], Any]

# The attribute of `DeviceMetrics`, the metric's name, and its description.
_DEVICE_COUNTERS = (
    ("cache_hits", "algo_cache_hits", "Problems whose algorithm was cached"),
    ("cache_misses", "algo_cache_misses", "Problems that waited for an algorithm to be chosen"),
    ("tunings", "tunings", "Finished searches for the fastest algorithm"),
    ("plans_built", "plans_built", "Plans built for serving"),
    ("program_builds", "program_builds", "Times that a program was made ready for a set of input shapes"),
    ("operations", "flops", "Arithmetic operations served, counted as sums of products"),
    ("allocations", "device_allocations", "Blocks of memory taken from the driver"),
    ("shortages", "device_memory_shortages", "Times that a task found the device out of memory"),
    ("state_failures", "state_write_failures", "Cache entries that could not be written to the state folder"),
)
_DEVICE_GAUGES = (
    ("up", "worker_up", "Whether the device has a worker that takes tasks"),
    ("cache_entries", "algo_cache_entries", "Entries in the state folder when the worker last looked"),
    ("allocated_bytes", "device_allocated_bytes", "Device memory held for tensors, pools and workspace"),
    ("resident_bytes", "resident_bytes", "What resident tensors count against their budget"),
    ("resident_tensors", "resident_tensors", "Resident tensors"),
    ("program_bytes", "program_allocated_bytes", "Device memory held for programs: weights and buffers"),
    ("utilisation", "device_utilization_ratio", "The share of time that the device is busy, for any process"),
    ("used_bytes", "device_used_bytes", "Device memory in use, by any process"),
)
_DEVICE_HISTOGRAMS = (
    ("queue", "queue_duration_seconds", "Waiting for the device, apart from tuning"),
    ("transfer", "transfer_duration_seconds", "Copying between the host and the device"),
    ("compute", "compute_duration_seconds", "Running an algorithm"),
    ("tuning", "tuning_duration_seconds", "Choosing an algorithm"),
)


class Exposition(Collector):
    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._version = metadata.version("convserve")
        self._supervisor = os.getppid()

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._devices()
        yield from self._jobs()
        yield from self._processes()

    def _requests(self) -> Iterator[Metric]:
        metrics = self._metrics
        # A series that first shows a 1 hides that request from rate(), so the usual ones start at 0.
        counts = {
            (op, code): tally
            for op, codes in metrics.requests.items()
            for code, tally in codes.items()
            if code == "OK" or tally.total()
        }
        yield _counter("requests", "Finished requests, by operation and gRPC status", ("op", "code"), counts)
        yield _counter("request_failures", "Failed requests, by reason", ("reason",), _keyed(metrics.failures))
        description = "From a request's arrival until its reply is sent"
        yield _histogram("request_duration_seconds", description, ("op",), _keyed(metrics.durations))
        moved = _keyed({"received": metrics.received_bytes, "sent": metrics.sent_bytes})
        yield _counter("tensor_bytes", "Operands and results of successful requests", ("direction",), moved)
        yield _gauge("queue_depth", "Tasks that wait for the device, or run", ("device",), _keyed(metrics.queued))
        yield _gauge("inflight_bytes", "Host memory held by requests in progress", (), {(): metrics.inflight_bytes})
        yield _gauge("shared_bytes", "Host memory shared with clients", (), {(): metrics.shared_bytes})
        yield _gauge("serving", "Whether health says SERVING", (), {(): metrics.serving})

    def _devices(self) -> Iterator[Metric]:
        devices = self._metrics.devices
        tables: tuple[tuple[Callable[..., Metric], Any], ...] = (
            (_counter, _DEVICE_COUNTERS),
            (_gauge, _DEVICE_GAUGES),
            (_histogram, _DEVICE_HISTOGRAMS),
        )
        for family, table in tables:
            for attribute, name, description in table:
                samples = {(device,): getattr(board, attribute) for device, board in devices.items()}
                yield family(name, description, ("device",), samples)
        endings = {(device, kind): count for device, board in devices.items() for kind, count in board.endings.items()}
        yield _counter("worker_restarts", "Workers that ended, by cause", ("device", "cause"), endings)

        described, sizes, limits = {}, {}, {("", name): limit for name, limit in self._config.limits().items()}
        for device, board in devices.items():
            with suppress(ValueError):
                facts = json.loads(board.facts.read())
                identity = facts["identity"]
                libraries = " ".join(f"{name}={version}" for name, version in sorted(identity["versions"].items()))
                described[device, identity["name"], identity["device"], libraries] = 1
                sizes[device,] = identity["memory_bytes"]
                limits |= {(str(device), name): limit for name, limit in facts["limits"].items()}
        yield _gauge("device_info", "Each device and its engine", ("device", "engine", "model", "libraries"), described)
        yield _gauge("device_memory_bytes", "The size of the device's memory", ("device",), sizes)
        yield _gauge("limit", "The limits in force, by the name of their setting", ("device", "name"), limits)

    def _jobs(self) -> Iterator[Metric]:
        metrics = self._metrics
        yield _gauge("jobs", "Stored jobs, by state", ("state",), _keyed(metrics.jobs))
        yield _counter("job_items", "Items of jobs that have finished", ("outcome",), _keyed(metrics.job_items))
        yield _gauge("job_pending_items", "Items of jobs that are still to run", (), {(): metrics.pending_items})
        yield _gauge("job_stored_bytes", "What all jobs count against their quotas", (), {(): metrics.job_bytes})
        failures = {(): metrics.job_storage_failures}
        yield _counter("job_storage_failures", "Times that the job folder held jobs up", (), failures)

    def _processes(self) -> Iterator[Metric]:
        metrics, build = self._metrics, {(self._version, platform.python_version()): 1}
        yield _gauge("build_info", "The versions of convserve and Python", ("version", "python"), build)
        yield _counter("frontend_restarts", "Front ends that ended", (), {(): metrics.frontend_restarts})
        dropped = {(): metrics.dropped_log_lines}
        yield _counter("log_dropped_lines", "Log lines that standard error did not take", (), dropped)
        rows = len(metrics.pulses)
        roles = [
            ("supervisor", 0),
            *(("frontend", row) for row in range(rows - 1)),
            ("clerk", 0),
            *(("worker", device) for device in metrics.devices),
            ("monitor", 0),
        ]
        pids = (self._supervisor, *map(int, metrics.pids))
        uses = {role: use for role, pid in zip(roles, pids, strict=True) if (use := host.process_use(pid))}
        for family, field, name, description in (
            (_gauge, "private_bytes", "process_private_bytes", "Host memory of a process, apart from what is shared"),
            (_gauge, "threads", "process_threads", "Threads of a process"),
            (_gauge, "descriptors", "process_open_fds", "Open files and sockets of a process"),
            (_counter, "cpu_seconds", "process_cpu_seconds", "Processor time of a process"),
        ):
            samples = {role: getattr(use, field) for role, use in uses.items()}
            yield family(name, description, ("role", "index"), samples)


def _keyed(samples: Mapping[Any, Any]) -> _Samples:
    return {(label,): sample for label, sample in samples.items()}


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples) -> Metric:
    for labels, sample in samples.items():
        if not math.isnan(value := sample.total() if isinstance(sample, Tally) else sample):
            family.add_metric(list(map(str, labels)), value)
    return family


def _counter(name: str, description: str, labels: tuple[str, ...], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"convserve_{name}", description, labels=labels), samples)


def _gauge(name: str, description: str, labels: tuple[str, ...], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"convserve_{name}", description, labels=labels), samples)


def _histogram(
    name: str, description: str, labels: tuple[str, ...], samples: Mapping[tuple[Any, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"convserve_{name}", description, labels=labels)
    for values, histogram in samples.items():
        within = itertools.accumulate(count.total() for count in histogram.counts)
        buckets = list(zip(map(floatToGoString, BUCKETS), within, strict=True))
        family.add_metric(list(map(str, values)), buckets, histogram.seconds.total())
    return family
