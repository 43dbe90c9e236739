"""What Prometheus scrapes. Every label has a fixed set of values; a shape is never one."""

import bisect
import itertools
import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from convserve.core.errors import ConvError
from convserve.server.ledger import Ledger

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf)
_OPS = (
    *("forward", "dgrad", "wgrad", "backward", "conv_transpose", "softmax", "put", "fetch"),
    *("free", "renew", "tune", "info", "attach", "unknown"),
)
_CODES = sorted({"OK", ConvError.code, *(kind.code for kind in ConvError.__subclasses__())})


class Metrics:
    """Counters belong to the worker, which serves the page. Tallies may be written by any process."""

    def __init__(self, ledger: Ledger | None = None) -> None:
        ledger = ledger or Ledger(1)
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = _Requests(ledger)
        registry.register(self.requests)

        def counter(name: str, description: str) -> Counter:
            return Counter(f"convserve_{name}", description, registry=registry)

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"convserve_{name}", description, registry=registry)

        self.cache_hits = counter("algo_cache_hits", "Problems whose algorithm was cached")
        self.cache_misses = counter("algo_cache_misses", "Problems that waited for an algorithm to be chosen")
        self.tunings = counter("tunings", "Finished searches for the fastest algorithm")
        self.plans_built = counter("plans_built", "Plans built for serving")
        self.device_allocations = counter("device_allocations", "Blocks of memory taken from the driver")
        self.device_bytes = gauge("device_allocated_bytes", "Device memory held for tensors, pools and workspace")
        self.resident_bytes, self.inflight_bytes, self.shared_bytes, self.queued = ledger.tallies(4)
        for name, description, tally in (
            ("resident_bytes", "What resident tensors count against their budget", self.resident_bytes),
            ("inflight_bytes", "Host memory held by requests in progress", self.inflight_bytes),
            ("shared_bytes", "Host memory shared with clients", self.shared_bytes),
        ):
            gauge(name, description).set_function(tally.total)


class _Requests(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._counts = {op: dict(zip(_CODES, ledger.tallies(len(_CODES)), strict=True)) for op in _OPS}
        self._buckets = {op: ledger.tallies(len(_SECONDS)) for op in _OPS}
        self._seconds = dict(zip(_OPS, ledger.tallies(len(_OPS)), strict=True))

    def finished(self, op: str, code: str, seconds: float) -> None:
        self._counts[op][code].add(1)
        self._buckets[op][bisect.bisect_left(_SECONDS, seconds)].add(1)
        self._seconds[op].add(seconds)

    def collect(self) -> Iterator[Metric]:
        counts = CounterMetricFamily(
            "convserve_requests", "Finished requests, by operation and gRPC status", labels=("op", "code")
        )
        durations = HistogramMetricFamily(
            "convserve_request_duration_seconds", "From a request's arrival until its reply is sent", labels=("op",)
        )
        for op in _OPS:
            for code, tally in self._counts[op].items():
                if count := tally.total():
                    counts.add_metric((op, code), count)
            within = list(itertools.accumulate(tally.total() for tally in self._buckets[op]))
            if within[-1]:
                buckets = list(zip(map(floatToGoString, _SECONDS), within, strict=True))
                durations.add_metric((op,), buckets, self._seconds[op].total())
        yield from (counts, durations)
