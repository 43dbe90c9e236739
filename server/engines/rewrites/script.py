"""A rewrite writes a script of copies, fills and inner problems; a script is built into a plan."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import ActivationFunction, Convolution, Direction, Problem, Role
from convserve.server.common.alignment import aligned
from convserve.server.engines.base import Note, Plan, TwoStagePlan
from convserve.server.engines.device import Device
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View

# A script's buffers. The inputs follow these three.
_WORKSPACE, _TRANSFORMED_FILTER, _OUTPUT = range(3)

_Action = Callable[[Sequence[int]], None]

_Problem = TypeVar("_Problem", bound=Problem, contravariant=True)


@dataclass(frozen=True)
class _Zero:
    target: View


@dataclass(frozen=True)
class _Solve:
    problem: Problem
    operands: tuple[View, ...]


class Script:
    def __init__(self, problem: Problem) -> None:
        inputs = (View.dense(spec, slot) for slot, spec in enumerate(problem.inputs, _OUTPUT + 1))
        # The problem's inputs, then its output.
        self.operands = (*inputs, View.dense(problem.output, _OUTPUT))
        self.takes_filter = isinstance(problem, Convolution) and problem.direction is not Direction.WGRAD
        self.scratch_bytes = self.filter_bytes = 0
        self.notes: set[Note] = set()
        self.steps: list[Copy | _Zero | _Solve] = []

    @property
    def inner(self) -> Problem:
        """The inner problem that has the most to compute; one recipe serves it and the others."""
        solved = (step.problem for step in self.steps if isinstance(step, _Solve))
        return max(solved, key=lambda problem: problem.output.size + problem.inputs[0].size)

    @property
    def solves(self) -> int:
        return sum(isinstance(step, _Solve) for step in self.steps)

    @property
    def moved_bytes(self) -> int:
        """The bytes that the script's copies and fills read and write."""
        views = [step.target for step in self.steps if not isinstance(step, _Solve)]
        views += [step.source for step in self.steps if isinstance(step, Copy)]
        views += [step.target for step in self.steps if isinstance(step, Copy) for _ in step.tf32_offsets or ()]
        return sum(TensorSpec(view.dtype, view.shape).nbytes for view in views)

    def scratch(self, spec: TensorSpec, role: Role | None = None) -> View:
        """Allocates a temporary. One for an input filter may depend only on that filter, so it can be written once."""
        if role is Role.W and self.takes_filter:
            view = View.dense(spec, _TRANSFORMED_FILTER, self.filter_bytes)
            self.filter_bytes += aligned(spec.nbytes)
            return view
        view = View.dense(spec, _WORKSPACE, self.scratch_bytes)
        self.scratch_bytes += aligned(spec.nbytes)
        return view

    def zero(self, dense: View) -> None:
        self.steps.append(_Zero(dense))

    def copy(
        self,
        target: View,
        source: View,
        addend: View | None = None,
        negate: bool = False,
        activation: ActivationFunction | None = None,
        tf32_offsets: tuple[int, int] | None = None,
    ) -> None:
        if 0 not in target.shape:
            views = target.as_real(), source.as_real(), addend and addend.as_real()
            self.steps.append(Copy(*views, negate, activation, tf32_offsets))

    def solve(self, problem: Problem, operands: Sequence[View]) -> None:
        """Adds an inner problem. Its operands are dense and aligned: the inputs, then the output."""
        self.steps.append(_Solve(problem, tuple(operands)))


class Rewrite(Protocol[_Problem]):
    """Expresses a problem through simpler ones. Each is a frozen dataclass whose fields are plain JSON values."""

    def write(self, problem: _Problem, script: Script) -> None: ...


def roles(problem: Convolution) -> tuple[Role, ...]:
    """The problem's roles, in the order of a script's operands."""
    return (*problem.input_roles, problem.output_role)


class ScriptPlan(TwoStagePlan):
    def __init__(self, device: Device, script: Script, build_inner: Callable[[Problem], Plan]) -> None:
        self._device = device
        self._own_scratch_bytes = self.scratch_bytes = script.scratch_bytes
        self.filter_bytes = script.filter_bytes
        self._filter_actions: list[_Action] = []
        self._actions: list[_Action] = []
        solvers: dict[Problem, Callable[[Sequence[View]], _Action]] = {}
        with ExitStack() as cleanup:
            for step in script.steps:
                if not isinstance(step, _Solve):
                    actions = self._filter_actions if step.target.slot == _TRANSFORMED_FILTER else self._actions
                    actions.append(self._copy_or_fill_action(step))
                    continue
                if step.problem not in solvers:
                    plan = build_inner(step.problem)
                    cleanup.callback(plan.close)
                    solvers[step.problem] = self._add_inner_plan(plan, step)
                self._actions.append(solvers[step.problem](step.operands))
            self._cleanup = cleanup.pop_all()

    def transform_filter(self, w: int, transformed: int, scratch: int) -> None:
        buffers = (scratch, transformed, 0, 0, w)
        for action in self._filter_actions:
            action(buffers)

    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None:
        buffers = (scratch, transformed, output, *inputs)
        for action in self._actions:
            action(buffers)

    def close(self) -> None:
        self._cleanup.close()

    def _copy_or_fill_action(self, step: Copy | _Zero) -> _Action:
        if isinstance(step, Copy):
            copier = self._device.copier(step)
            views = (step.target, step.source, step.addend or step.target)
            return lambda buffers: copier(*_addresses(views, buffers))
        target = step.target
        nbytes = TensorSpec(target.dtype, target.shape).nbytes
        return lambda buffers: self._device.fill(buffers[target.slot] + target.offset, 0, nbytes)

    def _add_inner_plan(self, plan: Plan, first: _Solve) -> Callable[[Sequence[View]], _Action]:
        """Makes room for an inner plan, and takes over its first stage: every solve has the same filter."""
        staged = plan if isinstance(plan, TwoStagePlan) else None
        scratch_offset = self._own_scratch_bytes
        filter_offset = self.filter_bytes
        self.scratch_bytes = max(
            self.scratch_bytes, scratch_offset + (staged.scratch_bytes if staged else plan.workspace_bytes)
        )
        if staged and staged.filter_bytes:
            self.filter_bytes += staged.filter_bytes
            w = first.operands[1]
            self._filter_actions.append(
                lambda buffers: staged.transform_filter(
                    buffers[w.slot] + w.offset,
                    buffers[_TRANSFORMED_FILTER] + filter_offset,
                    buffers[_WORKSPACE] + scratch_offset,
                )
            )

        def solve(operands: Sequence[View], buffers: Sequence[int]) -> None:
            *inputs, output = _addresses(operands, buffers)
            scratch = buffers[_WORKSPACE] + scratch_offset
            if staged:
                staged.run_transformed(inputs, output, scratch, buffers[_TRANSFORMED_FILTER] + filter_offset)
            else:
                plan.run(inputs, output, scratch)

        return lambda operands: partial(solve, operands)


def _addresses(views: Sequence[View], buffers: Sequence[int]) -> list[int]:
    return [buffers[view.slot] + view.offset for view in views]
