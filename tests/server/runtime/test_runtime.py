"""The runtime in this process, with no worker or socket around it."""

from contextlib import closing

import numpy as np
import pytest

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import TensorNotFoundError
from convserve.core.geometry import Operation
from convserve.core.options import Policy, Tuning
from convserve.server.common.config import Config
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.memory.task_buffers import HostOperand, ResidentOperand
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import Compute, ComputeStep, TaskContext, Transfer, Tune
from tests.support.graphs import block, store
from tests.support.inprocess import CpuEngine, problem_of
from tests.support.oracle import Case, assert_close

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), padding=1)
PROBLEM = problem_of(CASE, "forward")
FORWARD = Compute((ComputeStep(Operation(PROBLEM, PROBLEM.output), Policy(), inputs=(0, 1), output=2),))


@pytest.fixture
def runtime(tmp_path):
    with closing(Runtime(CpuEngine(), KernelCache(), Config(state_dir=tmp_path), DeviceMetrics())) as opened:
        yield opened


def on_host(*arrays):
    return [HostOperand(array.ctypes.data) for array in arrays]


def prepared(runtime, task, operands):
    """The handle of a task that needs no search."""
    with pytest.raises(StopIteration) as end:
        next(runtime.prepare(task, operands))
    return end.value.value


def test_one_handle_runs_on_other_operands_with_no_further_planning(runtime, monkeypatch):
    Scheduler(runtime).complete(Tune(PROBLEM, Policy(), chosen_only=True))
    handle = prepared(runtime, FORWARD, [HostOperand(0)] * 3)
    for method in ("candidates", "build"):
        monkeypatch.setattr(runtime.engine, method, None)
    x, w, dy = CASE.operands()
    for scale in (1, -2, 3):
        scaled, y = x * scale, np.full(dy.shape, np.nan, "float32")
        runtime.run(handle, on_host(scaled, w, y), TaskContext())
        assert_close(y, CASE.expected("forward", scaled, w, dy), "float32")


def test_resident_operand_is_its_owners_and_is_refused_before_any_tuning(runtime):
    _, w, _ = CASE.operands()
    put = prepared(runtime, Transfer(PROBLEM.inputs[1]), on_host(w))
    (result,) = runtime.run(put, on_host(w), TaskContext(owner="first"))
    operands = [HostOperand(0), ResidentOperand(result.tensor_id), HostOperand(0)]
    with pytest.raises(TensorNotFoundError):
        next(runtime.prepare(FORWARD, operands, owner="second"))
    assert not runtime.searches
    next(runtime.prepare(FORWARD, operands, owner="first"))
    assert runtime.searches


def test_shortage_stops_background_tuning_before_it_drops_a_program(runtime, tmp_path):
    scheduler, twin, metrics = Scheduler(runtime), block(), runtime.metrics
    x, y, large = twin.array((4, 3, 64, 64)), np.empty((4, 5), "f4"), np.ones(2**16, "f4")
    program = store(Config(state_dir=tmp_path), "net", twin, Policy(tuning=Tuning.BACKGROUND))
    scheduler.complete(program.task((TensorSpec(DType.FLOAT32, x.shape),)), on_host(x, y))
    held = metrics.allocated_bytes.total()
    while metrics.allocated_bytes.total() == held:
        scheduler.run_next()
    runtime.memory._capacity = metrics.allocated_bytes.total()
    scheduler.complete(Transfer(TensorSpec(DType.FLOAT32, large.shape)), on_host(large))
    assert (metrics.shortages.total(), metrics.program_bytes.total()) == (1, held)
    assert scheduler.background.next_priority() is None
