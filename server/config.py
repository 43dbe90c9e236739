"""The server's settings. The command line gives each a flag and a CONVSERVE_* variable."""

import os
from dataclasses import dataclass, field
from pathlib import Path


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "convserve"


@dataclass(frozen=True)
class Config:
    listen: str = "127.0.0.1:50051"
    metrics_listen: str = "127.0.0.1:9464"
    state_dir: Path = field(default_factory=default_state_dir)
    engine: str = "auto"
    device: int = 0
    tuning_seconds: float = 3.0
    cache_entries: int = 10_000
    lease_seconds: float = 120.0
    queue_length: int = 1024
    staging_bytes: int = 512 * 2**20
    preload_plans: int = 256
    # None follows the number of cores.
    frontends: int | None = None
    spin_seconds: float | None = None
    # None follows the size of the device's memory, or for in-flight and shared bytes the host's.
    workspace_limit: int | None = None
    resident_bytes: int | None = None
    inflight_bytes: int | None = None
    shared_bytes: int | None = None
    log_level: str = "info"
