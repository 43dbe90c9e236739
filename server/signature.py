"""The key of the algorithm cache."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from convserve.core.dtypes import DType
from convserve.core.options import Precision
from convserve.core.problem import Convolution, Curve, Direction, Problem, Softmax, Storage

# Raise this when a change to the tuner, a rewrite or an engine should make old results be tuned again.
TUNER_VERSION = 3

_READERS: dict[str, Any] = {
    "direction": Direction,
    "activation": lambda fields: fields and Curve(**fields),
    **dict.fromkeys(("dtype", "out_dtype"), DType),
    **dict.fromkeys(("data_storage", "filter_storage"), Storage),
}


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

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Signature":
        """Raises ValueError for anything that this version's `to_json` did not make."""
        try:
            given = {name: _READERS.get(name, _frozen)(value) for name, value in data["problem"].items()}
            problem = Convolution(**given) if "direction" in given else Softmax(**given)
            rest = (data[name] for name in ("deterministic", "workspace_limit", "fingerprint", "timed", "pin"))
            signature = Signature(problem, Precision(data["precision"]), *rest)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError("it is not a signature") from error
        if digest(signature.to_json()) != digest(data):
            raise ValueError("it is from another version")
        return signature


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
