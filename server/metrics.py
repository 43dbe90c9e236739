"""What Prometheus scrapes. Every label has a fixed set of values; a shape is never one."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"convserve_{name}", description, labels, registry=registry)

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"convserve_{name}", description, registry=registry)

        self._requests = counter("requests", "Finished requests, by operation and gRPC status", "op", "code")
        self._duration = Histogram(
            "convserve_request_duration_seconds",
            "From a request's arrival until its reply is handed to gRPC",
            ["op"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.cache_hits = counter("algo_cache_hits", "Problems whose algorithm was cached")
        self.cache_misses = counter("algo_cache_misses", "Problems that waited for an algorithm to be chosen")
        self.tunings = counter("tunings", "Finished searches for the fastest algorithm")
        self.plans_built = counter("plans_built", "Plans built from cached recipes")
        self.device_allocations = counter("device_allocations", "Blocks of memory taken from the driver")
        self.device_bytes = gauge("device_allocated_bytes", "Device memory held for tensors, pools and workspace")
        self.resident_bytes = gauge("resident_bytes", "What resident tensors count against their budget")
        self.inflight_bytes = gauge("inflight_bytes", "Host memory held by requests in progress")

    def finished(self, op: str, code: str, seconds: float) -> None:
        self._requests.labels(op, code).inc()
        self._duration.labels(op).observe(seconds)
