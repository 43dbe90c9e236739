"""Which operators can join the work that precedes them. Each rule returns the fused work, or None.

The tuner then decides whether one kernel does all of a fused convolution, or several.
"""

from dataclasses import replace

from convserve.core.problem import ActivationFunction, Convolution, Direction
from convserve.server.engines.strided_copy import Copy

Fusible = Convolution | Copy


def with_residual(work: Fusible) -> Convolution | None:
    if isinstance(work, Copy) or work.direction is not Direction.FORWARD or work.residual or work.activation:
        return None
    return replace(work, residual=True)


def with_activation(work: Fusible, activation: ActivationFunction) -> Fusible | None:
    if work.activation or (isinstance(work, Convolution) and not activation.is_fusible):
        return None
    return replace(work, activation=activation)
