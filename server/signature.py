"""The key of the algorithm cache."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from convserve.core.options import Precision
from convserve.core.problem import Problem

# Raise this when a change to the tuner, a rewrite or an engine should make old results be tuned again.
TUNER_VERSION = 1


@dataclass(frozen=True)
class Signature:
    problem: Problem
    precision: Precision
    deterministic: bool
    workspace_limit: int
    fingerprint: str
    # The fastest candidate that passes the check, rather than the first in the engine's order.
    timed: bool
    pin: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "summary": str(self.problem), "tuner_version": TUNER_VERSION}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
