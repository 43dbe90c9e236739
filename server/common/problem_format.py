"""A problem as JSON, which is part of the key of every cached algorithm, bar and compiled kernel.

Any change to what is written for an existing problem orphans those. Write a new field only where it differs from its
default.
"""

from collections.abc import Mapping
from typing import Any

from convserve.core.dtypes import DType
from convserve.core.problem import ActivationFunction, Convolution, Direction, Gate, Problem, Softmax, StorageOrder


def problem_to_json(problem: Problem) -> dict[str, Any]:
    if isinstance(problem, Softmax):
        return {
            "dtype": problem.dtype,
            "outer": problem.outer,
            "length": problem.length,
            "inner": problem.inner,
            "log": problem.log,
        }
    return {
        "direction": problem.direction,
        "dtype": problem.dtype,
        "out_dtype": problem.out_dtype,
        "batch": problem.batch,
        "channels": problem.channels,
        "filters": problem.filters,
        "groups": problem.groups,
        "x_size": problem.x_size,
        "w_size": problem.w_size,
        "stride": problem.stride,
        "padding": problem.padding,
        "dilation": problem.dilation,
        "data_storage": problem.data_storage,
        "filter_storage": problem.filter_storage,
        "flip": problem.flip,
        "bias": problem.bias,
        "residual": problem.residual,
        "activation": problem.activation and _activation_to_json(problem.activation),
        "plain_transpose": problem.plain_transpose,
    }


def problem_from_json(data: Mapping[str, Any]) -> Problem:
    if "direction" not in data:
        return Softmax(DType(data["dtype"]), data["outer"], data["length"], data["inner"], data["log"])
    return Convolution(
        direction=Direction(data["direction"]),
        dtype=DType(data["dtype"]),
        out_dtype=DType(data["out_dtype"]),
        batch=data["batch"],
        channels=data["channels"],
        filters=data["filters"],
        groups=data["groups"],
        x_size=tuple(data["x_size"]),
        w_size=tuple(data["w_size"]),
        stride=tuple(data["stride"]),
        padding=tuple((before, after) for before, after in data["padding"]),
        dilation=tuple(data["dilation"]),
        data_storage=StorageOrder(data["data_storage"]),
        filter_storage=StorageOrder(data["filter_storage"]),
        flip=data["flip"],
        bias=data["bias"],
        residual=data["residual"],
        activation=data["activation"] and _activation_from_json(data["activation"]),
        plain_transpose=data["plain_transpose"],
    )


def _activation_to_json(function: ActivationFunction) -> dict[str, Any]:
    gate = {"gate": function.gate} if function.gate else {}
    return {"slope": function.slope, "low": function.low, "high": function.high, "sigmoid": function.sigmoid, **gate}


def _activation_from_json(data: Mapping[str, Any]) -> ActivationFunction:
    gate = Gate(data["gate"]) if "gate" in data else None
    return ActivationFunction(data["slope"], data["low"], data["high"], data["sigmoid"], gate)
