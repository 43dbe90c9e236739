"""The calls that carry tensors. They come as a front end gets them, but with addresses in place of elements."""

import itertools
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import numpy as np

from convserve.core.dtypes import TensorSpec
from convserve.core.options import Policy, Tuning
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.embedded.launch import Launch
from convserve.server.embedded.session import Session
from convserve.server.memory.task_buffers import DeviceOperand, HostOperand, Operand, ResidentOperand
from convserve.server.programs.store import ProgramStore
from convserve.server.requests.operands import Sources
from convserve.server.requests.prepared import PreparedRequest
from convserve.server.requests.reply import Origin, reply_to
from convserve.server.requests.validation import ProgramCall, prepare
from convserve.server.runtime.planner import Choice
from convserve.server.tasks import Compute, Result, RunProgram, Task, TaskContext, Transfer

_MAX_LAUNCHES, _MAX_TENSORS_OF_ONES = 2048, 16
# Only the pace of the SDK's renewals, since tensors here never expire.
_LEASE_SECONDS = 86_400.0


class TensorCalls:
    def __init__(self, session: Session, programs: ProgramStore) -> None:
        self._session = session
        self._programs = programs
        self._launches: dict[bytes, Launch] = {}
        # The ids of the resident tensors of ones that the gradient of a bias takes, the oldest first.
        self._ones: dict[TensorSpec, str] = {}
        self._numbers = itertools.count(1)

    def run(self, header: bytes, places: Sequence[tuple[int, bool]], stream: int | None, deadline: float) -> bytes:
        """Takes a serialised Request, and returns a serialised Reply.

        `places` has the address of each chunked operand and then of each result, and whether that is on the GPU. The
        work comes after what is on `stream`, and before what follows there.
        """
        submitted, (prepared, sources, wants_stats) = time.monotonic(), self._validate(header)
        waits = wants_stats or stream is None or not all(is_on_gpu for _, is_on_gpu in places)
        context = TaskContext(submitted, wants_stats, deadline=deadline, waits=waits)
        results = self._session.in_turn(deadline, self._run, prepared, sources, places, stream, context)
        origin = Origin(f"embedded.{next(self._numbers)}", self._session.info.device, _LEASE_SECONDS)
        return reply_to(prepared, results, origin, wants_stats).SerializeToString()

    def launch_for(self, header: bytes, stream: int, deadline: float) -> Launch | None:
        """For a call whose tensors are all the caller's, on the GPU. None if it needs more than plans."""
        if (launch := self._launches.get(header)) and launch.is_current:
            return launch
        prepared = self._validate(header)[0]
        task = _task_of(prepared.task)
        if prepared.inline or not isinstance(task, Compute) or task.steps[0].operation.problem.is_empty:
            return None
        return self._session.in_turn(deadline, self._make_launch, header, task, prepared.operands, stream, deadline)

    def close(self) -> None:
        while self._launches:
            self._launches.popitem()[1].close()

    def _run(
        self,
        prepared: PreparedRequest,
        sources: Sources,
        places: Sequence[tuple[int, bool]],
        stream: int | None,
        context: TaskContext,
    ) -> list[Result]:
        session, runtime = self._session, self._session.runtime
        if stream is not None:
            session.wait_for(stream, "a program, a resident tensor, a host array, a bias's gradient or on_stats")
        runtime.housekeeping(context.submitted)
        buffers: list[Operand] = [self._ones_of(prepared.specs[name], context.deadline) for name in prepared.inline]
        buffers += [(DeviceOperand if is_on_gpu else HostOperand)(address) for address, is_on_gpu in places]
        operands = [
            ResidentOperand(sources[each].tensor_id) if isinstance(each, str) else buffers[each]
            for each in prepared.operands
        ]
        try:
            steps = runtime.execute(_task_of(prepared.task), operands, context)
            return cast(list[Result], session.complete(steps, context.deadline))
        finally:
            if stream is not None and not context.waits:
                session.hand_back(stream)

    def _make_launch(self, header: bytes, task: Compute, places: list[int], stream: int, deadline: float) -> Launch:
        runtime = self._session.runtime
        assert runtime.gpu
        handle = self._session.complete(runtime.prepare(task, [DeviceOperand(0)] * len(places)), deadline, stream)
        # Launches go out of date all at once, so the oldest tells.
        oldest = next(iter(self._launches.values()), None)
        if oldest and (not oldest.is_current or len(self._launches) >= _MAX_LAUNCHES):
            self.close()
        if header not in self._launches:
            choices = cast(list[Choice], handle.choices)
            self._launches[header] = Launch(runtime.gpu, runtime.planner, task, choices, places)
        return self._launches[header]

    def _validate(self, header: bytes) -> tuple[PreparedRequest, Sources, bool]:
        call, wants_stats = _parse(header)
        prepared, sources = call.prepare(self._programs) if isinstance(call, ProgramCall) else call
        self._session.info.limits.check(prepared.largest_bytes, prepared.operations)
        return prepared, sources, wants_stats

    def _ones_of(self, spec: TensorSpec, deadline: float) -> Operand:
        """They are kept, since an upload for each call would wait for the device."""
        runtime = self._session.runtime
        if spec not in self._ones:
            if len(self._ones) >= _MAX_TENSORS_OF_ONES:
                runtime.tensors.free(self._ones.pop(next(iter(self._ones))))
            ones = np.ones(spec.shape, spec.dtype.numpy)
            steps = runtime.execute(Transfer(spec), [HostOperand(ones.ctypes.data)], TaskContext(time.monotonic()))
            self._ones[spec] = cast(Any, self._session.complete(steps, deadline))[0].tensor_id
        return DeviceOperand(runtime.tensors.use(self._ones[spec]).block.address)


def without_background(task: RunProgram) -> RunProgram:
    return replace(task, policy=_waiting(task.policy), takes_any_size=False)


@lru_cache(maxsize=4096)
def _parse(header: bytes) -> tuple[tuple[PreparedRequest, Sources] | ProgramCall, bool]:
    request = pb.Request.FromString(header)
    op = cast(str, request.WhichOneof("call"))
    message = getattr(request, op)
    call = ProgramCall(message, streaming=True) if op == "run_program" else prepare(op, message, streaming=True)
    return call, not request.omit_stats


@lru_cache(maxsize=4096)
def _task_of(pickled: bytes) -> Task:
    task: Task = pickle.loads(pickled)
    if isinstance(task, Compute):
        return Compute(tuple(replace(step, policy=_waiting(step.policy)) for step in task.steps))
    return without_background(task) if isinstance(task, RunProgram) else task


def _waiting(policy: Policy) -> Policy:
    """Nothing runs between calls, and a thread that did would time its trials beside the caller's kernels."""
    return replace(policy, tuning=Tuning.WAIT) if policy.tuning is Tuning.BACKGROUND else policy
