"""The server's settings. `cli/serve.py` declares the flag and the CONVSERVE_* variable of each."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from convserve.server.common import host

_CORES_PER_FRONTEND = 3
_MAX_DEFAULT_FRONTENDS = 8
_SPIN_SECONDS, _MIN_CORES_TO_SPIN = 0.002, 8


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "convserve"


@dataclass(frozen=True)
class Config:
    listen: str = "127.0.0.1:50051"
    metrics_listen: str = "127.0.0.1:9464"
    health_listen: str = "off"
    lane_port: str = "0"
    state_dir: Path = field(default_factory=default_state_dir)
    engine: str = "auto"
    # Empty for all devices.
    devices: tuple[int, ...] = (0,)

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    insecure: bool = False

    tuning_seconds: float = 3.0
    tuning_share: float = 0.1
    cache_entries: int = 10_000
    preload_plans: int = 256
    lease_seconds: float = 120.0
    queue_length: int = 1024
    staging_bytes: int = 512 * 2**20
    stall_seconds: float = 60.0
    hang_seconds: float = 60.0
    release_seconds: float = 60.0
    drain_seconds: float = 25.0
    # With None, the default depends on the device; see `DeviceLimits`.
    workspace_limit: int | None = None
    resident_bytes: int | None = None
    tensor_bytes: int | None = None
    request_operations: float | None = None
    # With None, the default depends on the host; see `fitted_to_host`.
    frontends: int | None = None
    spin_seconds: float | None = None
    inflight_bytes: int | None = None
    shared_bytes: int | None = None

    # With None, it is a folder in the state folder.
    job_dir: Path | None = None
    job_bytes: int = 100 * 2**30
    job_days: float = 7.0

    program_bytes: int = 16 * 2**30
    program_shapes: int = 64

    log_level: str = "info"
    log_format: str = "text"

    def fitted_to_host(self) -> "Config":
        cores, memory = host.cpu_count(), host.memory_bytes()
        frontends = self.frontends or min(max(cores // _CORES_PER_FRONTEND, 1), _MAX_DEFAULT_FRONTENDS)
        spin_seconds = _SPIN_SECONDS if cores >= _MIN_CORES_TO_SPIN else 0.0
        shared_bytes = memory // 4 if self.shared_bytes is None else self.shared_bytes
        return replace(
            self,
            # Only Linux spreads a port's connections over its listeners, and a Unix socket has one listener.
            frontends=1 if sys.platform != "linux" or self.listen.startswith("unix:") else frontends,
            spin_seconds=spin_seconds if self.spin_seconds is None else self.spin_seconds,
            inflight_bytes=memory // 2 if self.inflight_bytes is None else self.inflight_bytes,
            shared_bytes=shared_bytes if sys.platform == "linux" else 0,
        )

    def limits(self) -> dict[str, float]:
        """The limits that do not depend on the device."""
        names = ("inflight_bytes", "shared_bytes", "queue_length", "cache_entries", "tuning_seconds", "lease_seconds")
        stored = ("job_bytes", "job_days", "program_bytes", "program_shapes")
        return {name: getattr(self, name) for name in (*names, "stall_seconds", *stored)}
