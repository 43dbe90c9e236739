"""Changes the operands' layout, dtype or padding, with at most one copy of each."""

from dataclasses import dataclass, replace

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Role, StorageOrder
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.views import View, channels_first


@dataclass(frozen=True)
class Repack:
    """Copies operands so that the inner problem has one layout for all of them, and never flips its filter."""

    storage: str
    # Each group's channels and filters are padded with zeros to a multiple of this.
    channel_multiple: int = 1
    # Operands and result are widened to this.
    dtype: str | None = None
    # The padding is written out around x, and the inner problem has none.
    pad_x: bool = False

    def inner(self, problem: Convolution) -> Convolution:
        def padded(count: int) -> int:
            return -(-count // self.channel_multiple) * self.channel_multiple * problem.groups

        inner = replace(
            problem,
            channels=padded(problem.group_channels),
            filters=padded(problem.group_filters),
            data_storage=StorageOrder(self.storage),
            filter_storage=StorageOrder(self.storage),
            flip=False,
        )
        if self.dtype:
            inner = replace(inner, dtype=DType(self.dtype), out_dtype=DType(self.dtype))
        if self.pad_x:
            inner = replace(inner, x_size=problem.padded_size, padding=((0, 0),) * problem.rank)
        return inner

    def write(self, problem: Convolution, script: Script) -> None:
        inner = self.inner(problem)
        operands = [
            given if self._usable_as_is(problem, inner, role) else script.scratch(inner.spec(role), role)
            for role, given in zip(roles(problem), script.operands, strict=True)
        ]
        *inputs, output = zip(roles(problem), script.operands, operands, strict=True)
        for role, given, staged in inputs:
            if staged is not given:
                whole, tf32_offsets = self._destination(inner, role, _grouped(staged, inner, role))
                source, target = self._common(problem, role, given, whole)
                if target.shape != whole.shape:
                    script.zero(staged)
                script.copy(target, source, tf32_offsets=tf32_offsets)
        script.solve(inner, operands)
        role, given, staged = output
        if staged is not given:
            target, source = self._common(problem, role, given, _grouped(staged, inner, role))
            if target.shape != _grouped(given, problem, role).shape:
                script.zero(given)
            script.copy(target, source)

    def _destination(self, inner: Convolution, role: Role, staged: View) -> tuple[View, tuple[int, int] | None]:
        """Where an input goes in its staged, grouped operand, and the copy's `tf32_offsets`."""
        return staged, None

    def _usable_as_is(self, problem: Convolution, inner: Convolution, role: Role) -> bool:
        if role is Role.X and inner.padding != problem.padding:
            return False
        given, staged = (_grouped(View.dense(each.spec(role)), each, role) for each in (problem, inner))
        return given.lies_like(staged)

    def _common(self, problem: Convolution, role: Role, given: View, staged: View) -> tuple[View, View]:
        """Views of the given and of the staged, grouped operand, cut to the elements that both have."""
        given = _grouped(given, problem, role)
        if role is Role.X and self.pad_x:
            staged = staged[[slice(None)] * 3 + [slice(before, None) for before, _ in problem.padding]]
        window = [slice(min(sizes)) for sizes in zip(given.shape, staged.shape, strict=True)]
        return given[window], staged[window]

    def __str__(self) -> str:
        parts = [self.storage.replace("_", "-")]
        if self.channel_multiple > 1:
            parts.append(f"channels padded to {self.channel_multiple}")
        if self.dtype:
            parts.append(f"as {self.dtype}")
        if self.pad_x:
            parts.append("padded x")
        return ", ".join(parts)


def _grouped(view: View, problem: Convolution, role: Role) -> View:
    """Views an operand channels-first, with an axis for the groups. A filter is in cross-correlation order."""
    if role is Role.BIAS:
        return view.split(0, problem.groups)
    view = channels_first(view, problem.storage(role))
    if role is not Role.W:
        return view.split(1, problem.groups)
    step = -1 if problem.flip else 1
    return view.split(0, problem.groups)[[slice(None)] * 3 + [slice(None, None, step)] * problem.rank]
