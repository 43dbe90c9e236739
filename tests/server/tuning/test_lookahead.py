"""A program's layers compile side by side."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import pytest

from convserve.core.options import Policy, Tuning
from convserve.server.common.config import Config
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.tuning.queue import Priority
from tests.support.inprocess import CpuEngine, problem_of
from tests.support.oracle import Case

LAYERS = [problem_of(Case((1, channels, 9, 8), (4, channels, 3, 3)), "forward") for channels in (8, 10, 12, 14)]


class CompilingEngine(CpuEngine):
    """Its second candidate must be compiled."""

    def __init__(self):
        super().__init__()
        self.events = []

    def candidates(self, problem, workspace_limit, purposes=None):
        self.events.append(("list", problem))
        first, second, *_ = super().candidates(problem, workspace_limit)
        return [first, replace(second, compiles=True, compile_seconds=0.1)]

    def precompile(self, problem, recipe):
        self.events.append(("compile", problem))
        (done := Future()).set_result(None)
        return done

    def build(self, problem, recipe):
        self.events.append(("build", problem))
        return super().build(problem, recipe)


def choose(runtime, tuning, is_final=False):
    steps = runtime.planner.choose_layers(LAYERS, Policy(tuning=tuning), False, is_final)
    try:
        while True:
            if search := next(steps):
                runtime.searches.add_background(search.key, search.start)
                while runtime.searches.step(Priority.BACKGROUND):
                    pass
    except StopIteration as end:
        return list(end.value.values())


@pytest.fixture
def runtime(tmp_path):
    with closing(Runtime(CompilingEngine(), KernelCache(), Config(state_dir=tmp_path), DeviceMetrics())) as opened:
        yield opened


def test_first_choices_compile_before_any_is_tried_and_tuning_lists_nothing_again(runtime):
    choices, events = choose(runtime, Tuning.BACKGROUND), runtime.engine.events
    assert all(each.trial.passed and not each.signature.timed for each in choices)
    before_a_trial = events[: events.index(("build", LAYERS[0]))]
    compiled = [[problem for kind, problem in each if kind == "compile"] for each in (before_a_trial, events)]
    assert compiled == [LAYERS, LAYERS]
    events.clear()
    assert all(each.trial.passed and each.signature.timed for each in choose(runtime, Tuning.BACKGROUND, True))
    assert {kind for kind, _ in events} == {"compile", "build"}
