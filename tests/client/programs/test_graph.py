"""What the builder and the server refuse, and that each says why."""

import tracemalloc

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.client import Graph, InvalidArgumentError, TooLargeError
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.graph_messages import encode_graph
from convserve.core.graph_rules import resolve_call
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ProgramServiceStub
from tests.support.graphs import Twin, block, random_network
from tests.support.inprocess import CpuEngine

W = np.ones((4, 3, 3, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.conv(x, W[:, :2], name="stem"), r"node 'stem' \(conv\): x has 3 channels, .* takes 2"),
        (lambda g, x: g.conv(x, W[0]), "same 1 to 3 spatial axes"),
        (lambda g, x: g.conv(x, W, np.ones(3)), r"bias of node .* needs \(4,\)"),
        (lambda g, x: g.conv(x, W * 1e6), "not finite in float16"),
        (lambda g, x: g.conv(x, W * 1j), "use real numbers"),
        (lambda g, x: g.conv(x, W, stride=0), "stride is 0"),
        (lambda g, x: g.conv(x, W, layout="NHWC"), "no keyword 'layout'"),
        (lambda g, x: g.dense(g.global_max_pool(x), W[0, 0]), "must be ...,C and K,C"),
        (lambda g, x: g.add(x, g.conv(x, W)), r"\?x3x\?x\? and \?x4x\?x\?"),
        (lambda g, x: g.concat([x, g.flatten(x)]), "may differ only along axis 1"),
        (lambda g, x: g.max_pool(x, 2, padding=2), "less than the window's span"),
        (lambda g, x: g.max_pool(g.flatten(x), 2), "no spatial axis"),
        (lambda g, x: g.softmax(x, 4), "axis is 4"),
        (lambda g, x: g.clip(x, float("nan")), "not a finite number"),
        (lambda g, x: g.relu(x, name="x"), "used twice"),
        (lambda g, x: g.relu(Graph().input("x", 3)), "tensor of this graph"),
        (lambda g, x: g.input("y", 3, 4), "0 to 3 axes"),
        (lambda g, x: g.input("y"), "either channels or shape"),
        (lambda g, x: g.input("y", shape=(0, 3)), "give a positive size"),
        (lambda g, x: g.conv(g.cast(x, "uint8"), W), "is uint8, but it takes floating-point numbers; cast it"),
        (lambda g, x: g.add(x, g.cast(x, "float32")), "float16 and float32; cast them to one dtype"),
        (lambda g, x: g.divide(g.cast(x, "uint8"), 255), "cast them first, or give truncate=True"),
        (lambda g, x: g.multiply(g.cast(x, "uint8"), 0.5), "a value that uint8 cannot hold"),
        (lambda g, x: g.reshape(g.global_max_pool(x), (0, 2, -1)), r"\?x3x1x1, which cannot be reshaped"),
        (lambda g, x: g.reshape(x, g.argmax(x, 1)), "must be constant, or computed from shapes"),
        (lambda g, x: g.transpose(x, (0, 1, 1, 2)), "give different ones"),
        (lambda g, x: g.gather(x, [3]), "a position is 3, but axis 1 of x has size 3"),
        (lambda g, x: g.split(g.global_max_pool(x), [1, 1]), "cannot be reshaped"),
        (lambda g, x: g.slice(x, 1, step=0), "a step is 0"),
        (lambda g, x: g.pad(x, 1, "mirror"), "mode is 'mirror'; use one of constant, reflect"),
        (lambda g, x: g.pad(x, (1, 2, 3, 4)), r"give a \(before, after\) pair"),
        (lambda g, x: g.resize(x, 4, 2), "either size or scale"),
        (lambda g, x: g.resize(x, 2**25), "at most 16777216 are allowed"),
        (lambda g, x: g.split(x, 2**40), "use 1 to 1024"),
        (lambda g, x: g.group_norm(x, 2), "must divide the channels"),
        (lambda g, x: g.prelu(x, [1, 2]), "a value for each channel"),
        (lambda g, x: Graph("int8"), "not int8"),
    ],
)
def test_builder_refuses_at_once(mistake, message):
    graph = Graph("float16")
    with pytest.raises(InvalidArgumentError, match=message):
        mistake(graph, graph.input("x", 3))


def test_call_is_refused_by_input_or_by_node(client, load):
    twin = Twin()
    x, y = twin.input(3), twin.input(4)
    program = load(client, twin.output(twin.op("add", twin.layer("conv", x, W.shape), y)).graph)
    x, y = twin.array((1, 3, 5, 5)), twin.array((1, 4, 3, 3))
    for inputs, message in (
        ((x,), "takes in0, in1, but was given 1"),
        (({"in0": x, "other": y},), "takes in0, in1"),
        ((x.astype("f8"), y), "'in0' is float64, but the program takes float32"),
        ((x[0], y), r"'in0' has shape \(3, 5, 5\), but the program takes \?x3x\?x\?"),
        ((x[..., :2], y), r"\(conv\): w spans"),
        ((x, y[..., :2]), r"\(add\): its inputs are 1x4x3x3 and 1x4x3x2"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            program(*inputs)
    twin.assert_right(program({"in1": y, "in0": x}), x, y)


def test_tiny_call_that_implies_a_huge_intermediate_is_refused(client, load):
    twin = Twin()
    wide = twin.layer("conv", twin.input(1), (1, 1, 1, 1), padding=10**6)
    with pytest.raises(TooLargeError, match="tensor_bytes"):
        load(client, twin.output(twin.op("global_max_pool", wide)).graph)(np.ones((1, 1, 1, 1), "f4"))


def test_pooling_whose_first_axis_grows_and_last_shrinks_takes_little_memory(client, load):
    graph, x = Graph(), np.arange(2**12, dtype="f4").reshape(1, 1, 1, -1)
    graph.output("y", graph.max_pool(graph.input("x", 1), (x.size, 1), stride=(1, x.size), padding=(x.size - 1, 0)))
    np.testing.assert_array_equal(load(client, graph)(x + 1), np.ones((1, 1, x.size, 1)))
    pooling, y = (
        list(resolve_call(graph._finished()[0], (TensorSpec(DType.FLOAT32, x.shape),)).values())[-1].work,
        x.copy(),
    )
    tracemalloc.start()
    CpuEngine().device.pooler(pooling).run([x.ctypes.data], y.ctypes.data, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * x.nbytes


def test_ceil_mode_holds_with_valid_padding(client, load):
    graph = Graph()
    graph.output("y", graph.max_pool(graph.input("x", 1, 1), 2, padding="valid", ceil_mode=True))
    assert load(client, graph)(np.float32([[[1, 2, 3, 4, 5]]])).tolist() == [[[2, 4, 5]]]


def put(stub, graph, weights, name="raw"):
    frames = [pb.ProgramFrame(number=1, request=pb.PutProgramRequest(name=name, graph=graph))]
    return stub.PutProgram(iter([*frames, pb.ProgramFrame(number=2, chunk=weights)]), timeout=60)


def on_the_wire(twin):
    graph, weights = twin.graph._finished()
    return encode_graph(graph), b"".join(each.tobytes() for each in weights)


def test_server_checks_for_itself(server, channel_for):
    stub, twin = ProgramServiceStub(channel_for(server)), block()

    def refusal(change=lambda graph: None, cut=lambda weights: weights, **more):
        graph, weights = on_the_wire(twin)
        change(graph)
        with pytest.raises(grpc.RpcError) as failure:
            put(stub, graph, cut(weights), **more)
        assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        return failure.value.details()

    assert "no input or earlier node" in refusal(lambda graph: graph.nodes.reverse())
    assert "the operator of node 'relu_1' is 99" in refusal(lambda graph: setattr(graph.nodes[1], "operator", 99))
    assert "sets slope, which" in refusal(lambda graph: setattr(graph.nodes[1], "slope", 0.5))
    assert "does not know" in refusal(lambda graph: graph.nodes[1].MergeFromString(b"\xf8\x07\x01"))
    assert "may have 8192" in refusal(lambda graph: graph.nodes.extend([graph.nodes[1]] * 8192))
    assert "may take 32768" in refusal(lambda graph: graph.nodes[1].inputs.extend(["in0"] * 32768))
    assert "0 outputs" in refusal(lambda graph: graph.ClearField("outputs"))
    assert "4 bytes short" in refusal(cut=lambda weights: weights[:-4])
    assert "lack only" in refusal(cut=lambda weights: weights + b"1234")
    assert "name is '../up'" in refusal(name="../up")
    assert "raw" not in [each.name for each in server.client.programs()]

    put(stub, *on_the_wire(twin))
    x = twin.array((1, 3, 2, 2))
    tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=x.shape, values=x.ravel())
    (reply,) = stub.RunProgram(pb.RunProgramRequest(name="raw", inputs=[tensor], delivery={"as_values": True})).outputs
    twin.assert_right(np.float32([reply.result.values]), x)
    assert stub.RemoveProgram(pb.RemoveProgramRequest(name="raw")).removed


NUMBERS = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**62])
LISTS = ("w_shape", "stride", "padding", "dilation", "output_padding", "window")


@settings(max_examples=150)
@given(seed=st.integers(0, 5), data=st.data())
@pytest.mark.slow
def test_any_damaged_graph_gets_a_clear_answer(server, channel_for, seed, data):
    stub, (twin, rank) = ProgramServiceStub(channel_for(server)), random_network(seed, "float32")
    graph, weights = on_the_wire(twin)
    node = data.draw(st.sampled_from(graph.nodes))
    own = [field.name for field, _ in node.ListFields() if field.name in LISTS]
    field = data.draw(st.sampled_from([*own * 3, *LISTS, "operator", "groups", "axis", "padding_mode"]))
    if field in LISTS:
        getattr(node, field)[:] = data.draw(st.lists(NUMBERS, max_size=2 + rank))
    else:
        setattr(node, field, data.draw(NUMBERS if field in ("groups", "axis") else st.integers(0, 16)))
    try:
        request = pb.PutProgramRequest(name="damaged", graph=graph, policy={"tuning": pb.TUNING_OFF})
        stub.PutProgram(iter([pb.ProgramFrame(number=1, request=request), pb.ProgramFrame(number=2, chunk=weights)]))
        x = twin.array((1, 3, 4, 4, 4)[: 2 + rank])
        tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=x.shape, data=x.tobytes())
        stub.RunProgram(pb.RunProgramRequest(name="damaged", inputs=[tensor]), timeout=60)
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"), error.details()
    finally:
        stub.RemoveProgram(pb.RemoveProgramRequest(name="damaged"))
