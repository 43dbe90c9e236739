"""An engine with a second kernel provider, added as CONTRIBUTING.md describes."""

from types import SimpleNamespace

import pytest

from convserve.core.options import Policy, Precision
from convserve.server.common.config import Config
from convserve.server.engines.base import Candidate, EngineError, Purpose, Traits
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cpu.provider import NumpyProvider
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.provider import KernelProvider
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import FaultGuards
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.signature import Signature
from convserve.server.tasks import Tune
from convserve.server.tuning.tuner import Tuner
from tests.support.inprocess import GPU_TRAITS, outcome_of, problem_of
from tests.support.oracle import Case

PROBLEM = problem_of(Case((2, 3, 9, 8), (4, 3, 3, 3)), "forward")


class SecondProvider(KernelProvider):
    """Offers one right kernel, borrowed from NumPy's provider, and one that writes zeros."""

    name = "second"

    def __init__(self, device, version):
        self.versions = {"second": version}
        self._device = device

    def candidates(self, problem, workspace_limit):
        return [Candidate(name, {"kernel": name}) for name in ("zeros", "borrowed")] if problem == PROBLEM else []

    def build(self, problem, recipe):
        if recipe["kernel"] == "borrowed":
            return NumpyProvider().build(problem, {"algorithm": "taps", "tile": (1, *problem.y_size)})

        def run(inputs, output, workspace):
            self._device.fill(output, 0, problem.output.nbytes)

        return SimpleNamespace(workspace_bytes=0, run=run, close=lambda: None)


def engine_with(version="1"):
    device = CpuDevice()
    return Engine(device, [NumpyProvider(), SecondProvider(device, version)], Traits())


def rank(folder, version):
    config = Config(state_dir=folder, tuning_seconds=60)
    runtime = Runtime(engine_with(version), KernelCache(), config, DeviceMetrics())
    ranking = Scheduler(runtime).complete(Tune(PROBLEM, Policy(), chosen_only=False))
    runtime.close()
    return ranking


def test_second_providers_candidates_follow_the_main_ones_best():
    best, *rest = NumpyProvider().candidates(PROBLEM, 2**20)
    listed = engine_with().candidates(PROBLEM, 2**20)
    assert [listed[0], *listed[3:]] == [best, *rest]
    assert [each.recipe for each in listed[1:3]] == [
        {"library": "second", "kernel": "zeros"},
        {"library": "second", "kernel": "borrowed"},
    ]


def test_recipe_of_a_missing_provider_is_refused_by_name():
    with pytest.raises(EngineError, match="no kernel provider named 'third'"):
        engine_with().build(PROBLEM, {"library": "third"})


def test_tuner_times_and_checks_a_new_providers_kernels(tmp_path):
    trials = {trial.name: trial for trial in rank(tmp_path, "1").trials}
    assert trials["borrowed"].seconds > 0
    assert (bool(trials["borrowed"].rejection), bool(trials["zeros"].rejection)) == (False, True)


def test_new_version_of_any_provider_is_tuned_again(tmp_path):
    assert [rank(tmp_path, version).cache_hit for version in "1121"] == [False, True, False, True]


@pytest.mark.parametrize(
    ("case", "shunned", "routes"),
    [
        (Case((1, 1, 64, 64), (1, 1, 3, 3)), Purpose.MATRIX_SHAPE, {""}),
        (
            Case((1, 3, 64, 64), (16, 3, 3, 3), bias=True),
            ~Purpose.EXTRA_CHANNELS,
            {"", "channels-last", "channels-last, channels padded to 4"},
        ),
        (
            Case((1, 3, 64, 64), (8, 3, 4, 4), "float16", 2, layout="channels_last"),
            Purpose.MATRIX_SHAPE | Purpose.EXTRA_CHANNELS,
            {"", "space-to-depth 1x1", "space-to-depth 0x1"},
        ),
    ],
)
def test_provider_is_not_listed_behind_a_route_that_it_gains_nothing_from(case, shunned, routes):
    engine = engine_with()
    engine.traits, second = GPU_TRAITS, engine.providers[1]
    second.candidates, second.gains_nothing_from = lambda *_: [Candidate("second", {})], shunned
    names = [each.name for each in next(recipes.candidate_tiers(engine, problem_of(case, "forward"), 2**30))]
    assert {name.removesuffix("second").removesuffix(" > ") for name in names if name.endswith("second")} == routes


def test_pin_finds_its_kernel_behind_a_route_that_the_provider_gains_nothing_from(tmp_path):
    engine, problem = engine_with(), problem_of(Case((1, 1, 9, 8), (1, 1, 3, 3)), "forward")
    engine.traits, second = Traits(GPU_TRAITS.preferred_storage), engine.providers[1]
    second.candidates = lambda *_: [Candidate("borrowed", {"kernel": "borrowed"})]
    listed = next(recipes.candidate_tiers(engine, problem, 2**30))
    pinned = next(each for each in listed if each.name == "channels-last > borrowed")
    second.gains_nothing_from = Purpose.MATRIX_SHAPE
    assert pinned not in next(recipes.candidate_tiers(engine, problem, 2**30))
    signature = Signature(problem, Precision.FULL, False, 2**30, "test", True, recipes.algorithm_id(pinned.recipe))
    metrics = DeviceMetrics()
    guards = FaultGuards(engine, tmp_path, 1e13, metrics.heartbeat)
    entry = outcome_of(Tuner(engine, MemoryPool(engine.device, metrics), guards, 60).search(signature))
    assert entry.chosen.name == pinned.name
