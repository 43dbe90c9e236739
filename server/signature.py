"""The key of the algorithm cache."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from convserve.core.options import Precision
from convserve.core.problem import Problem
from convserve.server.common.problem_format import problem_from_json, problem_to_json

# Raise this when a change to the tuner, a rewrite or an engine should make old results be tuned again.
TUNER_VERSION = 7


@dataclass(frozen=True)
class Signature:
    problem: Problem
    precision: Precision
    deterministic: bool
    workspace_limit: int
    fingerprint: str
    # Whether the choice is the fastest candidate that passes the check, and not just the first.
    timed: bool
    pin: str | None = None

    @property
    def wants_split_tf32(self) -> bool:
        """Whether to list three TF32 products for one of float32. Where plain TF32 is allowed, they cannot win."""
        return self.precision is Precision.FULL or self.pin is not None

    def to_json(self) -> dict[str, Any]:
        """The digest of this is the cache key, so any change to what is written orphans every entry."""
        return {
            "problem": problem_to_json(self.problem),
            "precision": self.precision,
            "deterministic": self.deterministic,
            "workspace_limit": self.workspace_limit,
            "fingerprint": self.fingerprint,
            "timed": self.timed,
            "pin": self.pin,
            "summary": str(self.problem),
            "tuner_version": TUNER_VERSION,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Signature":
        """Raises ValueError for anything that this version's `to_json` did not make."""
        try:
            signature = Signature(
                problem=problem_from_json(data["problem"]),
                precision=Precision(data["precision"]),
                deterministic=data["deterministic"],
                workspace_limit=data["workspace_limit"],
                fingerprint=data["fingerprint"],
                timed=data["timed"],
                pin=data["pin"],
            )
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError("it is not a signature") from error
        if digest(signature.to_json()) != digest(data):
            raise ValueError("it is from another version")
        return signature


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
