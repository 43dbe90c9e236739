"""Batches on a device whose streams overlap, with the scheduler driven by hand."""

import math
import time
from contextlib import closing

import numpy as np
import pytest

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import DeadlineExceededError
from convserve.core.options import Policy, Tuning
from convserve.server.common.config import Config
from convserve.server.engines.base import EngineError
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.memory.task_buffers import HostOperand
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import TaskContext, WarmProgram
from tests.support.deferred import deferred_engine
from tests.support.graphs import block, store

TWINS, SAMPLE, MAX_BATCH, REUSED = (block(seed=1), block(seed=2)), (3, 6, 5), 8, 12345


class Call:
    """Once it is done, its buffers go to someone else, who fills them with REUSED."""

    def __init__(self, scheduler, program, twin, batch=1, value=None, deadline=math.inf):
        self.twin, self.given, self.outcomes = twin, twin.array((batch, *SAMPLE)), []
        if value is not None:
            self.given[...] = value
        self.x, self.y = self.given.copy(), np.zeros((batch, 5), "f4")
        operands = [HostOperand(each.ctypes.data) for each in (self.x, self.y)]
        task, context = program.task((TensorSpec(DType.FLOAT32, self.x.shape),)), TaskContext(deadline=deadline)
        self.queued = scheduler.submit(task, operands, context, self.done)

    def done(self, outcome):
        self.outcomes.append(outcome)
        self.result = self.y.copy()
        self.x[...] = self.y[...] = REUSED

    def assert_right(self):
        assert isinstance(self.outcomes[0], list), self.outcomes
        self.twin.assert_right(self.result, self.given)


@pytest.fixture
def warmed(tmp_path):
    config, rng = Config(state_dir=tmp_path), np.random.default_rng(0)
    with closing(Runtime(deferred_engine(rng), KernelCache(), config, DeviceMetrics())) as runtime:
        scheduler, programs = Scheduler(runtime), []
        for twin in TWINS:
            programs.append(stored := store(config, f"net{len(programs)}", twin, Policy(tuning=Tuning.OFF), MAX_BATCH))
            task = stored.task((TensorSpec(DType.FLOAT32, (1, *SAMPLE)),))
            scheduler.complete(WarmProgram(task, task.path, for_batching=True))
        # No further size is built from here on.
        runtime.upkeep.has_work = lambda priority: False
        runtime.engine.device.defers = True
        yield scheduler, programs


def finish(scheduler, calls):
    deadline = time.monotonic() + 60
    while not all(call.outcomes for call in calls):
        assert time.monotonic() < deadline
        scheduler.run_next()


def test_results_are_those_of_lone_calls_whatever_the_neighbours_do(warmed):
    (scheduler, programs), rng = warmed, np.random.default_rng(1)
    calls, plain, expired, cancelled, in_flight = [], [], [], set(), 0
    for _ in range(1500):
        action, which = rng.choice(["call", "poison", "expire", "cancel", "run"], p=[0.3, 0.05, 0.03, 0.07, 0.55]), 0
        which, batch = int(rng.random() < 0.1), int(rng.choice([1, 1, 1, 2, 3, 9]))
        options = {"call": {}, "poison": {"value": rng.choice([np.nan, np.inf, 1e30])}, "expire": {"deadline": 0}}
        if action in options:
            calls.append(Call(scheduler, programs[which], TWINS[which], batch, **options[action]))
            {"call": plain, "expire": expired}.get(action, []).append(calls[-1])
        elif action == "run":
            scheduler.run_next()
        elif waiting := [call for call in calls if not call.outcomes]:
            cancelled.add(call := waiting[rng.integers(min(len(waiting), 4))])
            in_flight += bool(call.queued.wait_for_device)
            call.queued.cancel()
            assert call.outcomes
    finish(scheduler, calls)
    for call in calls:
        assert len(call.outcomes) == 1 and (call.x == REUSED).all() and (call.y == REUSED).all()
    for call in plain:
        if call not in cancelled or call.outcomes[0]:
            call.assert_right()
    assert all(isinstance(call.outcomes[0], DeadlineExceededError) for call in expired if call not in cancelled)
    sizes = {call.outcomes[0][0].batch_size for call in plain if call.outcomes[0]}
    assert in_flight > 5 and {1, 2, 4, MAX_BATCH} <= sizes and max(sizes) == MAX_BATCH


def test_second_batch_is_launched_while_the_first_runs_and_no_heartbeat_hides_a_hang(warmed, monkeypatch):
    scheduler, (program, _) = warmed
    with monkeypatch.context() as patched:
        patched.setattr(scheduler.runtime.engine.device, "has_passed", lambda event: False)
        calls = [Call(scheduler, program, TWINS[0]) for _ in range(3 * MAX_BATCH)]
        scheduler.run_next()
        beat = scheduler.runtime.heartbeat.beat
        for _ in range(5):
            scheduler.run_next()
        assert [bool(call.queued.wait_for_device) for call in calls] == [True] * 2 * MAX_BATCH + [False] * MAX_BATCH
        assert scheduler.runtime.heartbeat.beat == beat and scheduler.runtime.heartbeat.activity
    finish(scheduler, calls)
    for call in calls:
        call.assert_right()


@pytest.mark.parametrize("method", ["start_after", "has_passed"])
def test_calls_of_a_failed_batch_run_alone(warmed, monkeypatch, method):
    def fail(event):
        raise EngineError("planted")

    scheduler, (program, _) = warmed
    monkeypatch.setattr(scheduler.runtime.engine.device, method, fail)
    finish(scheduler, calls := [Call(scheduler, program, TWINS[0]) for _ in range(4)])
    for call in calls:
        call.assert_right()
        assert call.outcomes[0][0].batch_size == 1
