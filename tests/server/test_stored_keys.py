"""The keys under which algorithms and bars are stored. Every digest here is the one that the first release computed."""

import json
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest

from convserve.core.dtypes import DType
from convserve.core.options import Precision
from convserve.core.problem import ActivationFunction, Convolution, Direction, Gate, Softmax, StorageOrder
from convserve.server import signature as signatures
from convserve.server.algo_cache import Trial
from convserve.server.common.engine_info import EngineInfo
from convserve.server.common.problem_format import problem_from_json, problem_to_json
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import FaultGuards
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature, digest

PLAIN = Convolution(Direction.FORWARD, DType.FLOAT32, DType.FLOAT32, 2, 4, 6, 1, (9,), (3,), (1,), ((0, 0),), (1,))
EVERYTHING = Convolution(
    *(Direction.DGRAD, DType.FLOAT16, DType.FLOAT32, 2, 4, 6, 2, (9, 8), (3, 2), (2, 1), ((1, 0), (2, 3)), (1, 2)),
    *(StorageOrder.CHANNELS_LAST, StorageOrder.VECTORS_OF_4, True, True, True, ActivationFunction(0.5, 0.0, 6.0), True),
)
SOFTMAX = Softmax(DType.FLOAT32, 2, 3, 4, True)
CACHE_KEYS = {
    PLAIN: "779e754825b3f059c8ff3c6e0b377d25",
    EVERYTHING: "1db395ff6b77fdb9fe7196f781796d4a",
    SOFTMAX: "0a078053cb58582df37791eeeab7fc3c",
}
BAR_KEYS = {PLAIN: "3d3c9827fac723d96344a78807ec1627", EVERYTHING: "62dba14fdead578352c30078be1e9d07"}


@pytest.mark.parametrize("problem", CACHE_KEYS, ids=str)
def test_cache_key_changes_only_with_the_tuners_version(problem, monkeypatch):
    monkeypatch.setattr(signatures, "TUNER_VERSION", 3)
    signature = Signature(problem, Precision.FULL, False, 2**20, "gpu", True, "pin")
    assert digest(signature.to_json()) == CACHE_KEYS[problem]
    assert Signature.from_json(json.loads(json.dumps(signature.to_json()))) == signature


@pytest.mark.parametrize("problem", BAR_KEYS, ids=str)
def test_bar_is_found_though_the_fingerprint_has_gained_cublas(problem, tmp_path):
    (tmp_path / "barred").mkdir()
    (tmp_path / "barred" / f"{BAR_KEYS[problem]}.json").write_text('{"format": 1, "algorithms": ["id"]}')
    info = EngineInfo("cudnn", "gpu", {"cudnn": "9.19.0", "cublas": "13.1.0"}, 1, 2**30)
    guards = FaultGuards(SimpleNamespace(info=info, device=CpuDevice()), tmp_path, 1e9, DeviceMetrics().heartbeat)
    assert guards.of(problem).bars("id")
    assert not guards.of(replace(problem, batch=3)).bars("id")


def test_algorithm_id_of_every_rewrite():
    route = (
        *(recipes.Residual(), recipes.Epilogue(), recipes.Unvector(), recipes.Split((1, 2))),
        *(recipes.Repack(StorageOrder.CHANNELS_LAST, 8, DType.FLOAT32, True), recipes.ComplexAsReal()),
        *(recipes.SpaceToDepth((0, 4), 8), recipes.AddAxis(), recipes.SplitSoftmax(1, 2)),
    )
    recipe = {"rewrites": list(map(recipes._rewrite_to_json, route)), "kernel": {}}
    assert recipes.algorithm_id(recipe) == "ba704b890229"
    assert recipes.route_of(recipe) == route


def test_no_field_is_left_out_of_a_writer():
    """Two problems that differ only in such a field would share an algorithm. Write it where it is not the default."""
    trial = Trial("id", "name", {"kernel": {}}, ("fft",), 1, 2.0, 3.0, "why", 4.0, True)
    gated = replace(EVERYTHING, activation=ActivationFunction(gate=Gate.GELU))
    written = [
        (EVERYTHING, problem_to_json(EVERYTHING)),
        (gated.activation, problem_to_json(gated)["activation"]),
        (SOFTMAX, problem_to_json(SOFTMAX)),
        (trial, trial.to_json()),
        *recipes._REWRITES.values(),
    ]
    for value, names in written:
        assert len(fields(value)) == len(names), value
    assert problem_from_json(problem_to_json(EVERYTHING)) == EVERYTHING
    assert problem_from_json(problem_to_json(gated)) == gated
    assert Trial.from_json(trial.to_json()) == trial
