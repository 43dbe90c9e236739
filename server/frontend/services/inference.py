"""The Open Inference Protocol: each program is a model.

Its stubs have the same protobuf names as tritonclient's, so only a front end's own process may import this.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from importlib import metadata
from typing import Any

import grpc
import numpy as np

from convserve.core.chunks import split_off
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import InvalidArgumentError, ProgramNotFoundError, TooLargeError
from convserve.core.messages import DTYPES, INFERENCE_SERVICE
from convserve.protos.v1 import inference_pb2 as oip
from convserve.server.frontend.handlers import Context, Handler, handling, unary
from convserve.server.metrics.programs import MAX_LABELLED, ProgramCounters
from convserve.server.programs.store import StoredProgram
from convserve.server.requests.app import AppContext
from convserve.server.requests.descriptions import describe_program
from convserve.server.requests.operands import OperandSource
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import parse, prepare_program, program_input

# The protocol's name for each dtype, and the field of its typed contents.
_DATATYPES = {
    DType.FLOAT16: ("FP16", None),
    DType.BFLOAT16: ("BF16", None),
    DType.FLOAT32: ("FP32", "fp32_contents"),
    DType.FLOAT64: ("FP64", "fp64_contents"),
    DType.INT8: ("INT8", "int_contents"),
    DType.INT16: ("INT16", "int_contents"),
    DType.INT32: ("INT32", "int_contents"),
    DType.INT64: ("INT64", "int64_contents"),
    DType.UINT8: ("UINT8", "uint_contents"),
    DType.UINT16: ("UINT16", "uint_contents"),
    DType.BOOL: ("BOOL", "bool_contents"),
}
_PLATFORM = "convserve"
# Triton's extensions that change where a tensor is, or what a result means. Other parameters are ignored.
_UNSUPPORTED = ("shared_memory_region", "classification")

_Raw = Sequence[bytes | memoryview]


class InferenceService:
    def __init__(self, app: AppContext) -> None:
        self._app = app
        self._version = metadata.version("convserve")

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Handler] = {
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
        }
        handlers = {name: unary(self._app, "model_metadata", name, each, oip) for name, each in methods.items()}
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(self._infer)
        handlers["ServerLive"] = _probe(lambda: oip.ServerLiveResponse(live=True))
        handlers["ServerReady"] = _probe(lambda: oip.ServerReadyResponse(ready=self._app.is_serving()))
        return grpc.method_handlers_generic_handler(INFERENCE_SERVICE, handlers)

    async def _model_ready(self, info: RequestInfo, request: oip.ModelReadyRequest) -> oip.ModelReadyResponse:
        with suppress(InvalidArgumentError, ProgramNotFoundError):
            self._find(request.name, request.version)
            return oip.ModelReadyResponse(ready=self._app.is_serving())
        return oip.ModelReadyResponse(ready=False)

    async def _server_metadata(
        self, info: RequestInfo, request: oip.ServerMetadataRequest
    ) -> oip.ServerMetadataResponse:
        return oip.ServerMetadataResponse(name="convserve", version=self._version, extensions=["statistics"])

    async def _model_metadata(self, info: RequestInfo, request: oip.ModelMetadataRequest) -> oip.ModelMetadataResponse:
        stored = self._find(request.name, request.version)
        program = describe_program(stored)
        inputs, outputs = (
            [{"name": each.name, "datatype": _datatype(each), "shape": each.shape} for each in tensors]
            for tensors in (program.inputs, program.outputs)
        )
        return oip.ModelMetadataResponse(
            name=program.name, versions=[str(program.version)], platform=_PLATFORM, inputs=inputs, outputs=outputs
        )

    async def _model_config(self, info: RequestInfo, request: oip.ModelConfigRequest) -> oip.ModelConfigResponse:
        stored = self._find(request.name, request.version)
        program = describe_program(stored)
        inputs, outputs = (
            [{"name": each.name, "data_type": f"TYPE_{_datatype(each)}", "dims": each.shape} for each in tensors]
            for tensors in (program.inputs, program.outputs)
        )
        config = oip.ModelConfig(name=program.name, platform=_PLATFORM, input=inputs, output=outputs)
        return oip.ModelConfigResponse(config=config)

    async def _statistics(self, info: RequestInfo, request: oip.ModelStatisticsRequest) -> oip.ModelStatisticsResponse:
        table, reply = self._app.metrics.programs, oip.ModelStatisticsResponse()
        named = [self._find(request.name, request.version)] if request.name else []
        for stored in named or await asyncio.to_thread(self._app.programs.all):
            table.add(name := stored.header.name)
            if counters := table.labelled().get(name):
                reply.model_stats.add(name=name, version=str(stored.header.version), **_statistics_of(counters))
            elif named:
                raise TooLargeError(f"the server keeps statistics for {MAX_LABELLED} programs, and {name!r} is not one")
        return reply

    async def _index(self, info: RequestInfo, request: oip.RepositoryIndexRequest) -> oip.RepositoryIndexResponse:
        headers = [stored.header for stored in await asyncio.to_thread(self._app.programs.all)]
        state = "READY" if self._app.is_serving() else "UNAVAILABLE"
        models = [{"name": each.name, "version": str(each.version), "state": state} for each in headers]
        return oip.RepositoryIndexResponse(models=models if state == "READY" or not request.ready else [])

    async def _infer(self, data: bytes, context: Context) -> bytes:
        with handling(self._app, "model_infer", context) as info:
            self._app.tracker.admit(info)
            head, uncopied = split_off(data, oip.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER)
            request = parse(oip.ModelInferRequest, head)
            raw = uncopied or request.raw_input_contents
            # These clients do not repeat a call that a new version has overtaken.
            with suppress(ProgramNotFoundError):
                return (await self._run(info, request, raw)).SerializeToString()
            return (await self._run(info, request, raw)).SerializeToString()
        return b""

    async def _run(self, info: RequestInfo, request: oip.ModelInferRequest, raw: _Raw) -> oip.ModelInferResponse:
        stored = self._find(request.model_name, request.model_version)
        self._app.attribute(info, stored)
        graph = stored.header.graph
        names = [each.name for each in graph.outputs]
        wanted = [_known("output", each, names) for each in request.outputs] or names
        given = _inputs(request, raw, {each.name: each.dtype or graph.dtype for each in graph.inputs})
        sources = {program_input(position): source for position, (_, source) in enumerate(given)}
        prepared = prepare_program(stored, tuple(spec for spec, _ in given), sources, streaming=False)
        with closing(TensorRequest(self._app, info, prepared, sources)) as running:
            await running.run()
            reply = oip.ModelInferResponse(
                model_name=stored.header.name, model_version=str(stored.header.version), id=request.id
            )
            for name in dict.fromkeys(wanted):
                spec = prepared.results[name]
                reply.outputs.add(name=name, datatype=_DATATYPES[spec.dtype][0], shape=spec.shape)
                reply.raw_output_contents.append(bytes(running.outgoing[names.index(name)]))
            return reply

    def _find(self, name: str, version: str) -> StoredProgram:
        stored = self._app.programs.get(name)
        if version not in ("", str(stored.header.version)):
            raise ProgramNotFoundError(f"program {name!r} has version {stored.header.version}, not {version!r:.50}")
        return stored


def _statistics_of(counters: ProgramCounters) -> dict[str, Any]:
    counts = {code: counter.total() for code, counter in counters.requests.items()}
    failed_seconds, calls = counters.failed_seconds.total(), counters.calls.total()
    durations = {
        "success": (counts["OK"], max(counters.duration.sum.total() - failed_seconds, 0)),
        "fail": (sum(counts.values()) - counts["OK"], failed_seconds),
        "queue": (calls, counters.queue_seconds.total()),
        "compute_input": (calls, counters.transfer_seconds.total()),
        "compute_infer": (calls, counters.compute_seconds.total()),
        "compute_output": (calls, 0),
    }
    return {
        "last_inference": int(1e3 * counters.last_request[0]),
        "inference_count": int(counters.samples.total()),
        "execution_count": int(counters.runs.total()),
        "inference_stats": {
            name: {"count": int(count), "ns": int(1e9 * seconds)} for name, (count, seconds) in durations.items()
        },
    }


def _datatype(tensor: Any) -> str:
    return _DATATYPES[DTYPES.require("dtype", tensor.dtype)][0]


def _probe(answer: Callable[[], Any]) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(data: bytes, context: Context) -> bytes:
        reply: bytes = answer().SerializeToString()
        return reply

    return grpc.unary_unary_rpc_method_handler(handle)


def _inputs(
    request: oip.ModelInferRequest, raw: _Raw, dtypes: Mapping[str, DType]
) -> list[tuple[TensorSpec, OperandSource]]:
    """Returns the request's inputs in the program's order."""
    names = list(dtypes)
    if sorted(_known("input", each, names) for each in request.inputs) != sorted(names):
        raise InvalidArgumentError(f"the request must have each of these inputs once: {', '.join(names)}")
    if len(raw) not in (0, len(names)) or (raw and any(each.contents.ByteSize() for each in request.inputs)):
        raise InvalidArgumentError("give raw_input_contents for every input, or contents for every input")
    found: dict[str, tuple[TensorSpec, OperandSource]] = {}
    for position, tensor in enumerate(request.inputs):
        dtype = dtypes[tensor.name]
        datatype, field = _DATATYPES[dtype]
        if tensor.datatype != datatype:
            raise InvalidArgumentError(f"input {tensor.name!r} is {tensor.datatype:.50}; the model takes {datatype}")
        if raw:
            source = OperandSource(raw[position])
        elif field:
            source = OperandSource(values=np.array(getattr(tensor.contents, field)))
        else:
            raise InvalidArgumentError(f"{datatype} travels only in raw_input_contents")
        found[tensor.name] = TensorSpec(dtype, tuple(tensor.shape)), source
    return [found[name] for name in names]


def _known(kind: str, tensor: Any, names: list[str]) -> str:
    if tensor.name not in names:
        raise InvalidArgumentError(f"the model has no {kind} {tensor.name!r:.300}; it has {', '.join(names)}")
    for parameter in _UNSUPPORTED:
        if parameter in tensor.parameters:
            raise InvalidArgumentError(f"{kind} {tensor.name!r} has the parameter {parameter}, which is not supported")
    return str(tensor.name)
