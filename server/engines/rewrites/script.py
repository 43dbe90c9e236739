"""A rewrite writes a script of copies, fills and inner problems; a script is built into a plan."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol, TypeVar

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Convolution, Problem, Role, Storage
from convserve.server.engines.base import Copy, Engine, Plan, aligned
from convserve.server.engines.views import View

# A script's buffers. The inputs follow these two.
_WORKSPACE, _OUTPUT = 0, 1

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
        self.scratch_bytes = 0
        self.steps: list[Copy | _Zero | _Solve] = []

    @property
    def inner(self) -> Problem:
        """The inner problem that has the most to compute; one recipe serves it and the others."""
        solved = (step.problem for step in self.steps if isinstance(step, _Solve))
        return max(solved, key=lambda problem: problem.output.size + problem.inputs[0].size)

    def scratch(self, spec: TensorSpec) -> View:
        view = View.dense(spec, _WORKSPACE, self.scratch_bytes)
        self.scratch_bytes += aligned(spec.nbytes)
        return view

    def zero(self, dense: View) -> None:
        self.steps.append(_Zero(dense))

    def copy(
        self, target: View, source: View, addend: View | None = None, negate: bool = False, relu: bool = False
    ) -> None:
        if 0 not in target.shape:
            self.steps.append(Copy(target.as_real(), source.as_real(), addend and addend.as_real(), negate, relu))

    def solve(self, problem: Problem, operands: Sequence[View]) -> None:
        """The operands are dense and aligned: the inputs, then the output."""
        self.steps.append(_Solve(problem, tuple(operands)))


class Rewrite(Protocol[_Problem]):
    """A frozen dataclass whose fields are plain JSON values."""

    def write(self, problem: _Problem, script: Script) -> None: ...


def roles(problem: Convolution) -> tuple[Role, ...]:
    """In the order of a script's operands."""
    return (*problem.input_roles, problem.output_role)


def channels_first(view: View, storage: Storage) -> View:
    """The same elements, with the channels on the second axis. Vectors of channels stay last."""
    return view.move(-1, 1) if storage is Storage.CHANNELS_LAST else view


class ScriptPlan:
    def __init__(self, engine: Engine, script: Script, build_inner: Callable[[Problem], Plan]) -> None:
        self._engine = engine
        self._scratch_bytes = script.scratch_bytes
        self._inner: dict[Problem, Plan] = {}
        with ExitStack() as cleanup:
            for step in script.steps:
                if isinstance(step, _Solve) and step.problem not in self._inner:
                    self._inner[step.problem] = build_inner(step.problem)
                    cleanup.callback(self._inner[step.problem].close)
            self._actions = [self._action(step) for step in script.steps]
            self._cleanup = cleanup.pop_all()
        self.workspace_bytes = script.scratch_bytes + max(plan.workspace_bytes for plan in self._inner.values())

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        buffers = (workspace, output, *inputs)
        for action in self._actions:
            action(buffers)

    def close(self) -> None:
        self._cleanup.close()

    def _action(self, step: Copy | _Zero | _Solve) -> Callable[[Sequence[int]], None]:
        if isinstance(step, Copy):
            copier = self._engine.copier(step)
            views = (step.target, step.source, step.addend or step.target)
            return lambda buffers: copier(*_addresses(views, buffers))
        if isinstance(step, _Zero):
            target = step.target
            nbytes = TensorSpec(target.dtype, target.shape).nbytes
            return lambda buffers: self._engine.fill(buffers[target.slot] + target.offset, 0, nbytes)
        plan = self._inner[step.problem]

        def solve(buffers: Sequence[int]) -> None:
            *inputs, output = _addresses(step.operands, buffers)
            plan.run(inputs, output, buffers[_WORKSPACE] + self._scratch_bytes)

        return solve


def _addresses(views: Sequence[View], buffers: Sequence[int]) -> list[int]:
    return [buffers[view.slot] + view.offset for view in views]
