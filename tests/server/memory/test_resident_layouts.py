"""Resident tensors in the layout that an algorithm wants, on a CPU engine that has a GPU's tastes."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import ConvError
from convserve.core.geometry import Operation
from convserve.core.options import Policy, Precision
from convserve.core.problem import StorageOrder
from convserve.server.common.config import Config
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.rewrites.script import ScriptPlan
from convserve.server.memory.task_buffers import HostOperand, ResidentOperand
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import Compute, ComputeStep, Transfer
from tests.support.inprocess import GPU_TRAITS, CpuEngine, inputs_of, problem_of
from tests.support.oracle import OPS, Case, assert_close, random_case

CASE = Case((2, 8, 9, 7), (8, 8, 3, 3), padding=1)


def operand(given):
    return ResidentOperand(given) if isinstance(given, str) else HostOperand(given.ctypes.data)


class Rig:
    """Its engine solves only problems in `self.storage`, and counts its copies."""

    def __init__(self, folder, **settings):
        engine, self.copies, self.storage = CpuEngine(), 0, StorageOrder.CHANNELS_LAST
        listing, copier = engine.candidates, engine.device.copier

        def counting(copy):
            def run(*addresses):
                self.copies += 1
                copier(copy)(*addresses)

            return run

        engine.traits, engine.device.copier = GPU_TRAITS, counting
        engine.candidates = lambda problem, limit, _: listing(problem, limit)[: problem.data_storage is self.storage]
        self.metrics = DeviceMetrics()
        self.scheduler = Scheduler(Runtime(engine, KernelCache(), Config(state_dir=folder, **settings), self.metrics))

    def put(self, array):
        spec = TensorSpec(DType(array.dtype.name), array.shape)
        return self.scheduler.complete(Transfer(spec), [operand(array)])[0].tensor_id

    def fetch(self, tensor_id):
        spec = self.scheduler.runtime.tensors.use(tensor_id).spec
        array = np.empty(spec.shape, spec.dtype.numpy)
        self.scheduler.complete(Transfer(spec), [operand(tensor_id), operand(array)])
        return array

    def run(self, problem, inputs, keep, precision="direct"):
        result = np.empty(problem.output.shape, problem.output.dtype.numpy)
        operands = [operand(each) for each in (*inputs, result)]
        positions = tuple(range(len(inputs))), None if keep else len(inputs)
        step = ComputeStep(Operation(problem, problem.output), Policy(Precision(precision)), *positions)
        (outcome,) = self.scheduler.complete(Compute((step,)), operands)
        return outcome.tensor_id or result


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_resident_tensors_and_arrays(tmp_path, seed):
    rig, case = Rig(tmp_path), random_case(seed)
    for op in OPS:
        problem, operands = problem_of(case, op), [*case.operands(), case.bias_for(op)]
        arrays, expected = inputs_of(case, op, *operands), case.expected(op, *operands)
        resident = [rig.put(array) for array in arrays]
        for mix in range(8):
            inputs = [(arrays, resident)[mix >> min(index, 1) & 1][index] for index in range(len(arrays))]
            result = rig.run(problem, inputs, keep=mix >= 4, precision="full")
            assert_close(rig.fetch(result) if mix >= 4 else result, expected, case.dtype)
        assert [rig.fetch(each).tobytes() for each in resident] == [array.tobytes() for array in arrays]


def test_chain_of_warm_layers_copies_nothing(tmp_path):
    rig, (x, w, dy) = Rig(tmp_path), CASE.operands()
    problem, weights = problem_of(CASE, "forward"), rig.put(w)
    hidden = rig.run(problem, [rig.put(x), weights], keep=True)
    rig.copies = 0
    y = rig.run(problem, [hidden, weights], keep=True)
    assert rig.copies == 0
    assert_close(rig.fetch(y), CASE.expected("forward", CASE.expected("forward", x, w, dy), w, dy), "float32")
    assert rig.copies == 1


def test_tensor_that_is_both_operands_and_changes_hands(tmp_path):
    rig, case = Rig(tmp_path), Case((8, 8, 3, 3), (8, 8, 3, 3), padding=1)
    x, _, dy = case.operands()
    both = rig.put(x)
    for storage, each in (
        (StorageOrder.CHANNELS_LAST, case),
        (StorageOrder.CHANNELS_FIRST, replace(case, relu=True)),
    ) * 2:
        rig.storage = storage
        y = rig.run(problem_of(each, "forward"), [both, both], keep=False)
        assert_close(y, each.expected("forward", x, x, dy), "float32")


def test_failed_transform_of_a_filter_is_not_kept(tmp_path, monkeypatch):
    rig, (x, w, dy) = Rig(tmp_path), CASE.operands()
    problem, weights = problem_of(CASE, "forward"), rig.put(w)
    rig.run(problem, [x, w], keep=False)
    with monkeypatch.context() as patch:
        patch.setattr(ScriptPlan, "transform_filter", lambda *_: np.empty(2**60, "u1"))
        with pytest.raises(ConvError, match="MemoryError"):
            rig.run(problem, [x, weights], keep=False)
    assert_close(rig.run(problem, [x, weights], keep=False), CASE.expected("forward", x, w, dy), "float32")


def test_transformed_filters_keep_to_their_share_and_go_with_their_tensor(tmp_path):
    rig, (x, w, dy) = Rig(tmp_path, resident_bytes=3 * 4 * 2304), CASE.operands()
    filters = [rig.put(w * scale) for scale in range(1, 6)]
    for scale, weights in (*enumerate(filters, 1),) * 2:
        y = rig.run(problem_of(CASE, "forward"), [x, weights], keep=False)
        assert_close(y, scale * CASE.expected("forward", x, w, dy), "float32")
    tensors = rig.scheduler.runtime.tensors
    assert [len(tensors.use(each).transformed) for each in filters] == [1, 1, 1, 0, 0]
    tensors.free(filters[0])
    rig.run(problem_of(CASE, "forward"), [x, filters[-1]], keep=False)
    assert tensors.use(filters[-1]).transformed
