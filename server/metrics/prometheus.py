"""The page that Prometheus scrapes: the registry's metrics, and those that are read only at a scrape."""

import itertools
import json
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from convserve.server.common.config import Config
from convserve.server.metrics.programs import OTHER
from convserve.server.metrics.registry import Family, ServerMetrics
from convserve.server.metrics.shared_counters import SharedCounter


class PrometheusCollector(Collector):
    def __init__(self, config: Config, metrics: ServerMetrics) -> None:
        self._config = config
        self._metrics = metrics
        self._build = (metadata.version("convserve"), platform.python_version())
        self._supervisor_pid = os.getppid()

    def collect(self) -> Iterator[Metric]:
        build = Family(
            "gauge", "build_info", "The versions of convserve and Python", ("version", "python"), {self._build: 1}
        )
        scraped = (self._requests(), *self._programs(), build, *self._device_descriptions(), *self._processes())
        yield from map(_to_prometheus, (*scraped, *self._metrics.families, *self._device_families()))

    def _requests(self) -> Family:
        # A series that first shows a 1 hides that request from rate(), so the usual ones start at 0.
        counts = {
            (op, code): counter
            for op, codes in self._metrics.requests.items()
            for code, counter in codes.items()
            if code == "OK" or counter.total()
        }
        return Family("counter", "requests", "Finished requests, by operation and gRPC status", ("op", "code"), counts)

    def _programs(self) -> Iterator[Family]:
        programs = dict(self._metrics.programs.labelled())
        other = self._metrics.programs.other
        if any(each.total() for each in (*other.requests.values(), other.samples)):
            programs[OTHER] = other
        counts = {
            (name, code): counter
            for name, counters in programs.items()
            for code, counter in counters.requests.items()
            if code == "OK" or counter.total()
        }
        yield Family("counter", "program_requests", "Finished calls of programs", ("program", "code"), counts)
        durations = {(name,): counters.duration for name, counters in programs.items()}
        description = "From the arrival of a program's call until its reply is sent"
        yield Family("histogram", "program_duration_seconds", description, ("program",), durations)
        samples = {(name,): counters.samples for name, counters in programs.items()}
        yield Family("counter", "program_samples", "Samples that programs have computed", ("program",), samples)

    def _device_families(self) -> Iterator[Family]:
        """Joins the same metric of every device into one, with a `device` label."""
        devices = self._metrics.devices
        for families in zip(*(each.families for each in devices.values()), strict=True):
            samples = {
                (device, *labels): sample
                for device, family in zip(devices, families, strict=True)
                for labels, sample in family.samples.items()
            }
            yield families[0]._replace(labels=("device", *families[0].labels), samples=samples)

    def _device_descriptions(self) -> Iterator[Family]:
        described, sizes = {}, {}
        limits = {("", name): limit for name, limit in self._config.limits().items()}
        for device, metrics in self._metrics.devices.items():
            # The text is empty until a worker has started.
            with suppress(ValueError):
                worker = json.loads(metrics.worker_info.read())
                engine = worker["engine"]
                libraries = " ".join(f"{name}={version}" for name, version in sorted(engine["versions"].items()))
                described[device, engine["name"], engine["device"], libraries] = 1
                sizes[device,] = engine["memory_bytes"]
                limits |= {(str(device), name): limit for name, limit in worker["limits"].items()}
        labels = ("device", "engine", "model", "libraries")
        yield Family("gauge", "device_info", "Each device and its engine", labels, described)
        yield Family("gauge", "device_memory_bytes", "The size of the device's memory", ("device",), sizes)
        yield Family("gauge", "limit", "The limits in force, by the name of their setting", ("device", "name"), limits)

    def _processes(self) -> Iterator[Family]:
        metrics = self._metrics
        roles = [
            ("supervisor", 0),
            *(("frontend", row) for row in range(len(metrics.heartbeats) - 1)),
            # The job scheduler. Its label is public, and so keeps this name.
            ("clerk", 0),
            *(("worker", device) for device in metrics.devices),
            ("monitor", 0),
        ]
        memory, threads, files, seconds = {}, {}, {}, {}
        for role, pid in zip(roles, (self._supervisor_pid, *map(int, metrics.pids)), strict=True):
            if not pid:
                continue
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                usage, times = process.memory_info(), process.cpu_times()
                # Only Linux tells how much is shared.
                memory[role] = usage.rss - getattr(usage, "shared", 0)
                threads[role] = process.num_threads()
                files[role] = process.num_fds()
                seconds[role] = times.user + times.system
        labels = ("role", "index")
        description = "Host memory of a process, apart from what is shared"
        yield Family("gauge", "process_private_bytes", description, labels, memory)
        yield Family("gauge", "process_threads", "Threads of a process", labels, threads)
        yield Family("gauge", "process_open_fds", "Open files and sockets of a process", labels, files)
        yield Family("counter", "process_cpu_seconds", "Processor time of a process", labels, seconds)


def _to_prometheus(family: Family) -> Metric:
    name = f"convserve_{family.name}"
    if family.kind == "histogram":
        histogram = HistogramMetricFamily(name, family.description, labels=family.labels)
        for labels, sample in family.samples.items():
            counts = itertools.accumulate(count.total() for count in sample.counts)
            buckets = list(zip(map(floatToGoString, sample.buckets), counts, strict=True))
            histogram.add_metric(list(map(str, labels)), buckets, sample.sum.total())
        return histogram
    kind = CounterMetricFamily if family.kind == "counter" else GaugeMetricFamily
    metric = kind(name, family.description, labels=family.labels)
    for labels, sample in family.samples.items():
        value = sample.total() if isinstance(sample, SharedCounter) else sample
        if not math.isnan(value):
            metric.add_metric(list(map(str, labels)), value)
    return metric
