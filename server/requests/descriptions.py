"""The messages of the calls that carry no tensors: a ranking, a description of the server, and of a program."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import metadata
from weakref import WeakKeyDictionary

from convserve.core.graph import Resolved
from convserve.core.graph_messages import encode_graph
from convserve.core.graph_rules import check_graph
from convserve.core.messages import DTYPES, encode_policy
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.programs.store import StoredProgram
from convserve.server.tasks import Ranking, WorkerInfo

_programs: WeakKeyDictionary[StoredProgram, pb.Program] = WeakKeyDictionary()


def describe_ranking(ranking: Ranking) -> pb.TuneReply:
    candidates = (
        pb.Candidate(
            algorithm_id=trial.algorithm_id,
            algorithm=trial.name,
            seconds=trial.seconds,
            workspace_bytes=trial.workspace_bytes,
            error=trial.error,
            notes=trial.notes,
            rejection=trial.rejection,
            chosen=trial.algorithm_id == ranking.chosen_id,
            resident_seconds=trial.resident_seconds,
            chosen_for_resident=trial.algorithm_id == ranking.resident_id,
        )
        for trial in ranking.trials
    )
    return pb.TuneReply(candidates=candidates, cache_hit=ranking.cache_hit)


def describe_devices(devices: Sequence[WorkerInfo]) -> pb.InfoReply:
    engine, limits = devices[0].engine, [asdict(each.limits) for each in devices]
    return pb.InfoReply(
        engine=engine.name,
        engine_reason=devices[0].engine_reason,
        device=", ".join(dict.fromkeys(each.engine.device for each in devices)),
        versions={"convserve": own_version(), **engine.versions},
        limits={name: min(each[name] for each in limits) for name in limits[0]},
        device_memory_bytes=min(each.engine.memory_bytes for each in devices),
        devices=[each.device for each in devices],
    )


@cache
def own_version() -> str:
    return metadata.version("convserve")


def describe_program(stored: StoredProgram) -> pb.Program:
    """The message is shared, and must not be changed."""
    return _programs.get(stored) or _programs.setdefault(stored, _describe_program(stored))


def describe_with_graph(stored: StoredProgram) -> pb.Program:
    whole = pb.Program(graph=encode_graph(stored.header.graph))
    whole.MergeFrom(describe_program(stored))
    return whole


def _describe_program(stored: StoredProgram) -> pb.Program:
    header, graph, known = stored.header, stored.header.graph, check_graph(stored.header.graph)
    return pb.Program(
        **{name: getattr(header, name) for name in ("name", "version", "digest", "owner", "created", "max_batch")},
        dtype=DTYPES.encode(graph.dtype),
        inputs=(_tensor(each.name, known[each.name]) for each in graph.inputs),
        outputs=(_tensor(each.name, known[each.source]) for each in graph.outputs),
        weight_bytes=graph.weight_bytes,
        policy=encode_policy(header.policy),
    )


def _tensor(name: str, resolved: Resolved) -> pb.ProgramTensor:
    return pb.ProgramTensor(name=name, shape=resolved.shape, dtype=DTYPES.encode(resolved.dtype))
