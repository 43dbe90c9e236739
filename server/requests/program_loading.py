"""Validates the request that loads a program, and begins its upload."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError, NoAlgorithmError, TooLargeError
from convserve.core.graph import Graph, Resolved, check_program_name
from convserve.core.graph_messages import decode_graph
from convserve.core.graph_rules import check_graph, check_warm_shapes
from convserve.core.messages import decode_policy
from convserve.core.options import Tuning, parse_max_batch
from convserve.core.problem import Convolution
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.programs.store import ProgramStore, ProgramUpload
from convserve.server.programs.used_shapes import CallShape
from convserve.server.requests.validation import parse
from convserve.server.tasks import WorkerInfo

_MAX_REQUEST = 4 * 2**20


def begin_upload(store: ProgramStore, workers: Iterable[WorkerInfo], owner: str, first_frame: bytes) -> ProgramUpload:
    if len(first_frame) > _MAX_REQUEST:
        raise TooLargeError(f"a graph may take {format_bytes(_MAX_REQUEST)}, without its weights")
    frame = parse(pb.ProgramFrame, first_frame)
    if not frame.HasField("request"):
        raise InvalidArgumentError("the first frame must have the request")
    name, policy = check_program_name(frame.request.name), decode_policy(frame.request.policy)
    if not frame.request.policy.tuning:
        policy = replace(policy, tuning=Tuning.BACKGROUND)
    if policy.algo:
        raise InvalidArgumentError("policy.algorithm_id is set; a program has many algorithms, and takes no pin")
    graph = decode_graph(frame.request.graph)
    known = check_graph(graph)
    for worker in workers:
        _require_support(worker, graph, known)
    check_warm_shapes(graph, warm_shapes(frame.request))
    return ProgramUpload(store, owner, name, graph, policy, parse_max_batch(frame.request.max_batch or None))


def warm_shapes(request: pb.PutProgramRequest) -> list[CallShape]:
    return [tuple(tuple(each.shape) for each in call.inputs) for call in request.warm]


def _require_support(worker: WorkerInfo, graph: Graph, known: Mapping[str, Resolved]) -> None:
    for node in () if worker.computes_float64 else graph.nodes:
        if known[node.name].dtype is DType.FLOAT64 and isinstance(known[node.name].work, Convolution):
            raise NoAlgorithmError(
                f"the {worker.engine.name} engine lacks {node}: it does not compute in float64. Use float32"
            )
    if graph.weight_bytes > worker.limits.resident_bytes:
        raise TooLargeError(
            f"the program's weights take {format_bytes(graph.weight_bytes)}, and the server's resident_bytes "
            f"limit is {format_bytes(worker.limits.resident_bytes)}"
        )
