"""The bytes of a program's file, of its digest and of retired.json. Release 0.1.0 wrote the expected ones."""

import dataclasses
import json
import time
from types import SimpleNamespace

import numpy as np
import pytest

from convserve.core.dtypes import DType
from convserve.core.errors import StorageError
from convserve.core.graph import Graph, Input, Node, Operator, Output
from convserve.core.options import PaddingMode, Policy, Precision, Tuning
from convserve.server.programs.header import read_header
from convserve.server.programs.store import ProgramStore, ProgramUpload

# Every operator of that release, and every field at a value other than its default. The store does not check shapes.
NODES = (
    Node("a", Operator.CONV, ("x",), (2, 1, 1), True, (2,), (1, 0), (3,), 2, True),
    Node("b", Operator.CONV_TRANSPOSE, ("a",), (2, 1, 1), padding=PaddingMode.FULL, output_padding=(1,)),
    Node("c", Operator.MAX_POOL, ("b",), padding=PaddingMode.SAME, window=(2,), ceil_mode=True),
    Node("d", Operator.AVERAGE_POOL, ("c",), padding=PaddingMode.VALID, window=(3,), count_padding=True),
    Node("e", Operator.ADD, ("d", "d")),
    Node("f", Operator.CONCAT, ("e", "d"), axis=-1),
    Node("g", Operator.GLOBAL_MAX_POOL, ("f",)),
    Node("h", Operator.GLOBAL_AVERAGE_POOL, ("g",)),
    Node("i", Operator.FLATTEN, ("h",), features=2),
    Node("j", Operator.DENSE, ("i",), (1, 2)),
    Node("k", Operator.RELU, ("j",)),
    Node("l", Operator.LEAKY_RELU, ("k",), slope=0.1),
    Node("m", Operator.CLIP, ("l",), low=0.0, high=6.5),
    Node("n", Operator.SIGMOID, ("m",)),
    Node("ö", Operator.SOFTMAX, ("n",), axis=0),
)
GRAPH = Graph(DType.FLOAT16, (Input("x", 2, 1), Input("z", 3, 0)), NODES, (Output("y", "ö"), Output("z", "z")))
POLICY = Policy(Precision.FAST, True, "pinned", Tuning.BACKGROUND, 0)
WEIGHTS = bytes(range(16))

HEADER = (
    b'{"name": "net", "owner": "token:me", "version": 1, "created": 1700000000.25, "digest": '
    b'"be24462b8a6ad4031e752d88e9229ca4", "graph": {"dtype": "float16", "inputs": [["x", 2, 1], ["z", 3, 0]], '
    b'"nodes": [{"name": "a", "operator": "conv", "inputs": ["x"], "w_shape": [2, 1, 1], "bias": true, "stride": '
    b'[2], "padding": [1, 0], "dilation": [3], "groups": 2, "flip": true}, {"name": "b", "operator": '
    b'"conv_transpose", "inputs": ["a"], "w_shape": [2, 1, 1], "padding": "full", "output_padding": [1]}, {"name":'
    b' "c", "operator": "max_pool", "inputs": ["b"], "padding": "same", "window": [2], "ceil_mode": true}, '
    b'{"name": "d", "operator": "average_pool", "inputs": ["c"], "padding": "valid", "window": [3], '
    b'"count_padding": true}, {"name": "e", "operator": "add", "inputs": ["d", "d"]}, {"name": "f", "operator": '
    b'"concat", "inputs": ["e", "d"], "axis": -1}, {"name": "g", "operator": "global_max_pool", "inputs": ["f"]}, '
    b'{"name": "h", "operator": "global_average_pool", "inputs": ["g"]}, {"name": "i", "operator": "flatten", '
    b'"inputs": ["h"], "features": 2}, {"name": "j", "operator": "dense", "inputs": ["i"], "w_shape": [1, 2]}, '
    b'{"name": "k", "operator": "relu", "inputs": ["j"]}, {"name": "l", "operator": "leaky_relu", "inputs": ["k"],'
    b' "slope": 0.1}, {"name": "m", "operator": "clip", "inputs": ["l"], "low": 0.0, "high": 6.5}, {"name": "n", '
    b'"operator": "sigmoid", "inputs": ["m"]}, {"name": "\\u00f6", "operator": "softmax", "inputs": ["n"], "axis": '
    b'0}], "outputs": [["y", "\\u00f6"], ["z", "z"]]}, "policy": {"precision": "fast", "deterministic": true, '
    b'"algo": "pinned", "tuning": "background", "workspace_limit": 0}}'
)
TRAILER = bytes.fromhex("490600005c4c02e588e2cece")


@pytest.fixture
def store(tmp_path):
    return ProgramStore(SimpleNamespace(state_dir=tmp_path, program_bytes=2**30))


def put(store, graph=GRAPH, policy=POLICY, name="net"):
    upload = ProgramUpload(store, "token:me", name, graph, policy)
    upload.write(memoryview(WEIGHTS * (graph.weight_bytes // len(WEIGHTS))))
    stored = upload.commit()
    upload.close()
    return stored


def test_file_is_what_the_first_release_wrote(store, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1700000000.25)
    stored = put(store)
    assert stored.path.name == "a08a0fcbdeafd3c1b3a4b495b9a9c9d9.program"
    assert stored.path.read_bytes() == b"convserve program 1\n".ljust(64, b"\0") + WEIGHTS + HEADER + TRAILER
    assert (stored.header.graph.nodes, stored.header.policy) == (NODES, POLICY)
    assert (stored.header.graph.inputs, stored.header.graph.outputs) == (GRAPH.inputs, GRAPH.outputs)


@pytest.mark.parametrize(
    ("dtype", "policy", "digest"),
    [
        (DType.FLOAT32, Policy(), "7609a1393677ec056ed9a4e2c09ac879"),
        (DType.FLOAT64, Policy(Precision.DIRECT), "4ae5094b58469c98696632f2d9b5387b"),
        (DType.BFLOAT16, Policy(tuning=Tuning.OFF), "9021af179ebb3e135bbf0be278705a4e"),
    ],
)
def test_digest_is_what_the_first_release_gave(store, dtype, policy, digest):
    assert put(store, dataclasses.replace(GRAPH, dtype=dtype), policy).header.digest == digest


def test_new_field_changes_no_digest_until_it_is_written(store):
    @dataclasses.dataclass(frozen=True)
    class LaterPolicy(Policy):
        added: int = dataclasses.field(default_factory=int)

    assert put(store, policy=LaterPolicy(*dataclasses.astuple(POLICY))).header.digest == json.loads(HEADER)["digest"]


def test_every_field_is_stored(store):
    """A field that the writer lacked would let two different programs share a digest."""
    inputs = (Input("x", 2, 1, (8,), "the window of node 'c'"), Input("z", 0, 0, (), "it", DType.UINT8, (-1, 3)))
    nodes = (
        *NODES,
        Node("p", Operator.CONSTANT, (), dtype=DType.INT64, shape=(1,), integers=(2**63 - 1,)),
        Node("q", Operator.RESIZE, ("x", "p"), axes=(2,), numbers=(-np.inf,), mode="cubic", coordinates="half_pixel"),
        Node("r", Operator.RESIZE, ("x", "p"), antialias=True, exclude_outside=True),
    )
    header = put(store, dataclasses.replace(GRAPH, inputs=inputs, nodes=nodes)).header
    assert (header.graph.inputs, header.graph.nodes) == (inputs, nodes)
    assert all(map(any, zip(*inputs, strict=True))), "give every field of Input a value here"
    assert header.digest != json.loads(HEADER)["digest"]
    for kind, samples in ((Node, header.graph.nodes), (Policy, [header.policy])):
        for field in dataclasses.fields(kind):
            assert any(getattr(each, field.name) != field.default for each in samples), f"{field.name} is not stored"


@pytest.mark.parametrize("known", [b'"owner"', b'"outputs"', b'"features"', b'"tuning"'])
def test_unknown_key_is_refused(known):
    with pytest.raises(ValueError, match="'later' is unknown"):
        read_header(HEADER.replace(known, b'"later": 1, ' + known))


def test_retired_versions(store):
    for name in ("b", "a", "b"):
        put(store, name=name)
        store.remove("token:me", name)
    path = store.folder / "retired.json"
    assert path.read_bytes() == b'{"format": 1, "versions": {"a": 1, "b": 2}}'

    path.write_bytes(later := b'{"format": 2, "names": [["a", 1]]}')
    with pytest.raises(StorageError, match="format 2, which needs a later version"):
        put(store, name="a")
    assert path.read_bytes() == later
    path.write_bytes(b'{"format": 1, "vers')
    assert put(store, name="a").header.version == 1
