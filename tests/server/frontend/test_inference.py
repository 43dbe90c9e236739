"""The Open Inference Protocol, through an unmodified tritonclient."""

import subprocess
import sys
from contextlib import suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from convserve.core.chunks import split_off
from tests.support.docs import ROOT
from tests.support.graphs import Twin, block


@pytest.fixture
def kserve(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def source(name, array, datatype="FP32"):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


def two_by_two(dtype):
    twin = Twin(dtype)
    x = twin.op("concat", [twin.input(2), twin.input(1)], 1)
    return twin.output(y := twin.layer("conv", x, (4, 3, 3, 3)), twin.op("flatten", twin.op("global_max_pool", y)))


@pytest.mark.parametrize(("dtype", "datatype"), [("float16", "FP16"), ("float32", "FP32"), ("float64", "FP64")])
def test_metadata_and_inference(server, kserve, load, dtype, datatype):
    twin = two_by_two(dtype)
    name = load(server.client, twin.graph).name
    assert kserve.is_server_live()
    assert kserve.is_server_ready()
    assert [kserve.is_model_ready(*each) for each in ((name,), (name, "1"), (name, "2"), ("absent",), ("..",))] == [
        *(True, True, False, False, False)
    ]
    assert kserve.get_server_metadata().name == "convserve"
    assert (name, "1", "READY") in [(m.name, m.version, m.state) for m in kserve.get_model_repository_index().models]
    metadata, config = kserve.get_model_metadata(name), kserve.get_model_config(name).config
    shapes = {"in0": [-1, 2, -1, -1], "in1": [-1, 1, -1, -1], "out0": [-1, 4, -1, -1], "out1": [-1, 4]}
    tensors = [*metadata.inputs, *metadata.outputs]
    assert ({each.name: each.shape for each in tensors}, {each.datatype for each in tensors}) == (shapes, {datatype})
    assert {each.name: each.dims for each in (*config.input, *config.output)} == shapes
    assert model_config_pb2.DataType.Name(config.input[0].data_type) == f"TYPE_{datatype}"

    arrays = twin.array((2, 2, 5, 6)), twin.array((2, 1, 5, 6))
    inputs = [source("in1", arrays[1], datatype), source("in0", arrays[0], datatype)]
    result = kserve.infer(name, inputs, "1", request_id="mine")
    twin.assert_right((result.as_numpy("out0"), result.as_numpy("out1")), *arrays)
    assert (result.get_response().id, result.get_response().model_version) == ("mine", "1")
    second = kserve.infer(name, inputs, outputs=[triton.InferRequestedOutput("out1")])
    assert second.as_numpy("out0") is None
    np.testing.assert_allclose(second.as_numpy("out1"), result.as_numpy("out1"), rtol=2e-3)


def test_typed_contents(server, channel_for, load):
    twin, stub = block(), service_pb2_grpc.GRPCInferenceServiceStub(channel_for(server))
    request, x = (
        service_pb2.ModelInferRequest(model_name=load(server.client, twin.graph).name),
        twin.array((1, 3, 4, 4)),
    )
    request.inputs.add(name="in0", datatype="FP32", shape=x.shape).contents.fp32_contents.extend(x.ravel())
    twin.assert_right(triton.InferResult(stub.ModelInfer(request)).as_numpy("out0"), x)
    for mistake, message in (
        (lambda: request.inputs[0].contents.fp32_contents.pop(), "has 47 numbers"),
        (lambda: request.raw_input_contents.append(x.tobytes()[1:]), "or contents for every input"),
        (lambda: request.inputs[0].ClearField("contents"), "has 191 bytes"),
        (lambda: request.inputs[0].shape.__setitem__(0, -1), "no size may be negative"),
    ):
        mistake()
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
            stub.ModelInfer(request)


def test_refusals_name_their_cause(server, kserve, load):
    name, x = load(server.client, block().graph).name, np.ones((1, 3, 4, 4), "f4")
    good, shared = source("in0", x), triton.InferInput("in0", x.shape, "FP32").set_shared_memory("region", x.nbytes)
    for model, inputs, more, message in (
        ("absent", [good], {}, "NOT_FOUND.*no program named 'absent'"),
        (name, [good], {"model_version": "7"}, "NOT_FOUND.*has version 1"),
        (name, [], {}, "each of these inputs once: in0"),
        (name, [good, good], {}, "each of these inputs once: in0"),
        (name, [source("x", x)], {}, "no input 'x'; it has in0"),
        (name, [source("in0", x.astype("f2"), "FP16")], {}, "is FP16; the model takes FP32"),
        (name, [source("in0", x[:, :2])], {}, "INVALID_ARGUMENT.*3 channels"),
        (name, [shared], {}, "shared_memory_region"),
        (name, [good], {"outputs": [triton.InferRequestedOutput("out0", class_count=3)]}, "classification"),
    ):
        with pytest.raises(InferenceServerException, match=message):
            kserve.infer(model, inputs, **more)


def test_tokens_and_limits_apply(start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text("owner owners-secret-0123456789\n")
    server = start_server(token_file=tokens, credentials={"token": "owners-secret-0123456789"}, tensor_bytes=4096)
    twin, headers = block(), {"authorization": "Bearer owners-secret-0123456789"}
    server.client.load_program(twin.graph, name="net")
    x = twin.array((1, 3, 4, 4))
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        for call in (lambda: client.infer("net", [source("in0", x)]), lambda: client.get_model_metadata("net")):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        twin.assert_right(client.infer("net", [source("in0", x)], headers=headers).as_numpy("out0"), x)
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*tensor_bytes"):
            client.infer("net", [source("in0", np.tile(x, (10, 1, 1, 1)))], headers=headers)
    assert server.metric("convserve_requests_total", op="model_infer", code="OK") == 1


@settings(max_examples=300)
@given(st.lists(st.binary(max_size=200), max_size=3), st.text(max_size=5), st.data())
def test_raw_contents_are_split_off_as_protobuf_would_read_them(raw, name, data):
    def parsed(message):
        with suppress(DecodeError):
            return service_pb2.ModelInferRequest.FromString(message)

    whole = service_pb2.ModelInferRequest(model_name=name, inputs=[{"name": name}], raw_input_contents=raw)
    message = whole.SerializeToString()
    assert list(map(bytes, split_off(message, 7)[1])) == raw
    start = data.draw(st.integers(0, len(message)))
    message = message[:start] + data.draw(st.binary(max_size=4)) + message[start + data.draw(st.integers(0, 3)) :]
    head, values = split_off(message, 7)
    if (ours := parsed(head)) is not None:
        ours.raw_input_contents.extend(map(bytes, values))
    assert ours == parsed(message)


def test_every_field_and_call_is_tritons_own():
    # In a process of its own, since the two sets of stubs have the same names.
    script = "import os, convserve.protos.v1.inference_pb2 as m; os.write(1, m.DESCRIPTOR.serialized_pb)"
    ours = descriptor_pb2.FileDescriptorProto.FromString(
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "docs")
    )
    pool, messages, count = service_pb2.DESCRIPTOR.pool, [("inference", each) for each in ours.message_type], 0
    for scope, message in messages:
        theirs = pool.FindMessageTypeByName(f"{scope}.{message.name}")
        messages += [(theirs.full_name, each) for each in message.nested_type]
        for field in message.field:
            twin, count = theirs.fields_by_name[field.name], count + 1
            assert (field.number, field.type, field.label == field.LABEL_REPEATED) == (
                twin.number,
                twin.type,
                twin.is_repeated,
            )
    assert count > 60
    assert all(model_config_pb2.DataType.Value(each.name) == each.number for each in ours.enum_type[0].value)
    methods = pool.FindServiceByName("inference.GRPCInferenceService").methods_by_name
    assert all(f".{methods[each.name].output_type.full_name}" == each.output_type for each in ours.service[0].method)
