"""Rewrites that leave the convolution itself as it is."""

from dataclasses import dataclass, replace

from convserve.core.problem import Convolution, Role, StorageOrder
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.views import View, channels_first


@dataclass(frozen=True)
class AddAxis:
    """Solves a 1-D problem as 2-D with a single row. Nothing is copied."""

    def write(self, problem: Convolution, script: Script) -> None:
        inner = replace(
            problem,
            x_size=(1, *problem.x_size),
            w_size=(1, *problem.w_size),
            stride=(1, *problem.stride),
            padding=((0, 0), *problem.padding),
            dilation=(1, *problem.dilation),
        )
        script.solve(inner, script.operands)

    def __str__(self) -> str:
        return "as 2-D"


@dataclass(frozen=True)
class Epilogue:
    """Applies the bias and the activation in a separate pass over the result."""

    def write(self, problem: Convolution, script: Script) -> None:
        first, second, *bias, output = script.operands
        script.solve(replace(problem, bias=False, activation=None), (first, second, output))
        result = channels_first(output, problem.data_storage)
        addend = bias_like(result, bias[0], problem) if bias else None
        script.copy(result, result, addend, activation=problem.activation)

    def __str__(self) -> str:
        return "separate epilogue"


@dataclass(frozen=True)
class Residual:
    """Applies the residual and the activation in a separate pass. The bias stays with the convolution."""

    def inner(self, problem: Convolution) -> Convolution:
        return replace(problem, residual=False, activation=None)

    def write(self, problem: Convolution, script: Script) -> None:
        *others, residual, output = script.operands
        script.solve(self.inner(problem), (*others, output))
        script.copy(output, output, residual, activation=problem.activation)

    def __str__(self) -> str:
        return "separate residual"


@dataclass(frozen=True)
class Unvector:
    """Copies operands that hold their channels in vectors (NCHW_VECT_C) to channels-last."""

    def write(self, problem: Convolution, script: Script) -> None:
        def plain(storage: StorageOrder) -> StorageOrder:
            return StorageOrder.CHANNELS_LAST if storage.vector else storage

        inner = replace(problem, data_storage=plain(problem.data_storage), filter_storage=plain(problem.filter_storage))
        operands, results = [], []
        for role, given in zip(roles(problem), script.operands, strict=True):
            if role is Role.BIAS or not problem.storage(role).vector:
                operands.append(given)
                continue
            operands.append(script.scratch(inner.spec(role), role))
            vectors = operands[-1].split(-1, given.shape[1]).move(-2, 1)
            if role is problem.output_role:
                results.append((given, vectors))
            else:
                script.copy(vectors, given)
        script.solve(inner, operands)
        for given, vectors in results:
            script.copy(given, vectors)

    def __str__(self) -> str:
        return "unpack vectors"


def bias_like(result: View, bias: View, problem: Convolution) -> View:
    """The bias, repeated to the shape of a channels-first view of the result."""
    bias = bias.split(0, result.shape[1]) if problem.data_storage.vector else bias
    bias = bias.repeat(0, problem.batch)
    for axis in range(2, 2 + problem.rank):
        bias = bias.repeat(axis, result.shape[axis])
    return bias
