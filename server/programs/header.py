"""A stored program's header as JSON, and the digest of its content.

Every key, and every value that is left out as the default, is written here and not taken from the classes: both
enter the digest, which jobs and clients hold on to. A new key must be left out of programs that do not use it.
Readers refuse keys that they do not know, since those would change what a program computes.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from convserve.core.dtypes import DType
from convserve.core.graph import Graph, Input, Node, Operator, Output
from convserve.core.options import PaddingMode, Policy, Precision, Tuning

_Json = dict[str, Any]

_NODE_DEFAULTS: _Json = {
    "w_shape": [],
    "bias": False,
    "stride": [1],
    "padding": [0],
    "dilation": [1],
    "groups": 1,
    "flip": False,
    "output_padding": [0],
    "window": [],
    "ceil_mode": False,
    "count_padding": False,
    "axis": 1,
    "slope": 0.0,
    "low": None,
    "high": None,
    "features": 0,
    "dtype": None,
    "axes": [],
    "shape": [],
    "integers": [],
    "numbers": [],
    "mode": "",
    "coordinates": "",
    "antialias": False,
    "exclude_outside": False,
}
_POLICY_DEFAULTS: _Json = {
    "precision": "full",
    "deterministic": False,
    "algo": None,
    "tuning": "wait",
    "workspace_limit": None,
}
_DEFAULT_MAX_BATCH = 32


@dataclass(frozen=True, eq=False)
class Header:
    name: str
    owner: str
    version: int
    created: float
    digest: str
    graph: Graph
    policy: Policy
    max_batch: int = _DEFAULT_MAX_BATCH


def start_digest(graph: Graph, policy: Policy, max_batch: int = _DEFAULT_MAX_BATCH) -> "hashlib._Hash":
    """Starts a program's digest. The caller adds the weights."""
    written = [_write_graph(graph), _write_policy(policy) | _write_max_batch(max_batch)]
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode())


def write_header(header: Header) -> bytes:
    written = {
        "name": header.name,
        "owner": header.owner,
        "version": header.version,
        "created": header.created,
        "digest": header.digest,
        "graph": _write_graph(header.graph),
        "policy": _write_policy(header.policy),
        **_write_max_batch(header.max_batch),
    }
    return json.dumps(written).encode()


def read_header(text: bytes) -> Header:
    """Raises TypeError, ValueError or LookupError for what this version does not know."""
    given = dict(json.loads(text))
    header = Header(
        name=given.pop("name"),
        owner=given.pop("owner"),
        version=given.pop("version"),
        created=given.pop("created"),
        digest=given.pop("digest"),
        graph=_read_graph(given.pop("graph")),
        policy=_read_policy(given.pop("policy")),
        max_batch=given.pop("max_batch", _DEFAULT_MAX_BATCH),
    )
    _refuse_unread(given)
    return header


def _write_graph(graph: Graph) -> _Json:
    return {
        "dtype": graph.dtype.value,
        "inputs": list(map(_write_input, graph.inputs)),
        "nodes": list(map(_write_node, graph.nodes)),
        "outputs": [[each.name, each.source] for each in graph.outputs],
    }


def _read_graph(written: _Json) -> Graph:
    given = dict(written)
    graph = Graph(
        dtype=DType(given.pop("dtype")),
        inputs=tuple(map(_read_input, given.pop("inputs"))),
        nodes=tuple(map(_read_node, given.pop("nodes"))),
        outputs=tuple(Output(name=name, source=source) for name, source in given.pop("outputs")),
    )
    _refuse_unread(given)
    return graph


def _write_input(given: Input) -> list[Any] | _Json:
    if given.dtype:
        return {"name": given.name, "dtype": given.dtype.value, "shape": list(given.sizes), "fixed_by": given.fixed_by}
    fixed = [list(given.fixed_size), given.fixed_by] if given.fixed_size else []
    return [given.name, given.channels, given.spatial_axes, *fixed]


def _read_input(written: list[Any] | _Json) -> Input:
    if isinstance(written, dict):
        given = dict(written)
        dtype, sizes = DType(given.pop("dtype")), tuple(given.pop("shape"))
        described = Input(given.pop("name"), 0, 0, fixed_by=given.pop("fixed_by"), dtype=dtype, sizes=sizes)
        _refuse_unread(given)
        return described
    name, channels, spatial_axes, *fixed = written
    size, cause = fixed or ([], "")
    return Input(name=name, channels=channels, spatial_axes=spatial_axes, fixed_size=tuple(size), fixed_by=cause)


def _write_node(node: Node) -> _Json:
    written = {
        "name": node.name,
        "operator": node.operator.value,
        "inputs": list(node.inputs),
        "w_shape": list(node.w_shape),
        "bias": node.bias,
        "stride": list(node.stride),
        "padding": node.padding.value if isinstance(node.padding, PaddingMode) else list(node.padding),
        "dilation": list(node.dilation),
        "groups": node.groups,
        "flip": node.flip,
        "output_padding": list(node.output_padding),
        "window": list(node.window),
        "ceil_mode": node.ceil_mode,
        "count_padding": node.count_padding,
        "axis": node.axis,
        "slope": node.slope,
        "low": node.low,
        "high": node.high,
        "features": node.features,
        "dtype": node.dtype and node.dtype.value,
        "axes": list(node.axes),
        "shape": list(node.shape),
        "integers": list(node.integers),
        "numbers": list(node.numbers),
        "mode": node.mode,
        "coordinates": node.coordinates,
        "antialias": node.antialias,
        "exclude_outside": node.exclude_outside,
    }
    return _without_defaults(written, _NODE_DEFAULTS)


def _read_node(written: _Json) -> Node:
    given = _NODE_DEFAULTS | written
    padding, dtype = given.pop("padding"), given.pop("dtype")
    node = Node(
        name=given.pop("name"),
        operator=Operator(given.pop("operator")),
        inputs=tuple(given.pop("inputs")),
        w_shape=tuple(given.pop("w_shape")),
        bias=given.pop("bias"),
        stride=tuple(given.pop("stride")),
        padding=PaddingMode(padding) if isinstance(padding, str) else tuple(padding),
        dilation=tuple(given.pop("dilation")),
        groups=given.pop("groups"),
        flip=given.pop("flip"),
        output_padding=tuple(given.pop("output_padding")),
        window=tuple(given.pop("window")),
        ceil_mode=given.pop("ceil_mode"),
        count_padding=given.pop("count_padding"),
        axis=given.pop("axis"),
        slope=given.pop("slope"),
        low=given.pop("low"),
        high=given.pop("high"),
        features=given.pop("features"),
        dtype=dtype and DType(dtype),
        axes=tuple(given.pop("axes")),
        shape=tuple(given.pop("shape")),
        integers=tuple(given.pop("integers")),
        numbers=tuple(given.pop("numbers")),
        mode=given.pop("mode"),
        coordinates=given.pop("coordinates"),
        antialias=given.pop("antialias"),
        exclude_outside=given.pop("exclude_outside"),
    )
    _refuse_unread(given)
    return node


def _write_policy(policy: Policy) -> _Json:
    written = {
        "precision": policy.precision.value,
        "deterministic": policy.deterministic,
        "algo": policy.algo,
        "tuning": policy.tuning.value,
        "workspace_limit": policy.workspace_limit,
    }
    return _without_defaults(written, _POLICY_DEFAULTS)


def _read_policy(written: _Json) -> Policy:
    given = _POLICY_DEFAULTS | written
    policy = Policy(
        precision=Precision(given.pop("precision")),
        deterministic=given.pop("deterministic"),
        algo=given.pop("algo"),
        tuning=Tuning(given.pop("tuning")),
        workspace_limit=given.pop("workspace_limit"),
    )
    _refuse_unread(given)
    return policy


def _write_max_batch(max_batch: int) -> _Json:
    return {} if max_batch == _DEFAULT_MAX_BATCH else {"max_batch": max_batch}


def _without_defaults(written: _Json, defaults: _Json) -> _Json:
    return {key: value for key, value in written.items() if key not in defaults or value != defaults[key]}


def _refuse_unread(rest: _Json) -> None:
    if rest:
        raise ValueError(f"{min(rest)!r} is unknown")
