"""An engine's description, which a worker reports to the processes that have no device."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class EngineInfo:
    name: str
    device: str
    # The version of everything that decides which algorithms exist and what they compute.
    versions: Mapping[str, str]
    processors: int
    memory_bytes: int
    # How many devices of its kind this process can see.
    device_count: int = 1

    @property
    def fingerprint(self) -> str:
        """Equal on machines that can share tuning results."""
        versions = " ".join(f"{name}={version}" for name, version in sorted(self.versions.items()))
        return f"{self.name} on {self.device} x{self.processors} {versions}"
