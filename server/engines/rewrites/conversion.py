"""The copies of a `Conversion`: widening, writing out the padding or adding it back, and cutting to integers."""

from collections.abc import Iterator

from convserve.core.boundaries import Boundary, repetitions
from convserve.core.conversion import Conversion
from convserve.core.problem import Direction, Role
from convserve.server.engines.rewrites.script import Script, roles
from convserve.server.engines.rewrites.simple import bias_like
from convserve.server.engines.views import View, channels_first


def script_of(conversion: Conversion) -> Script:
    asked, inner, script = conversion.asked, conversion.inner, Script(conversion.asked)
    specs = (*conversion.inputs, conversion.output)
    given = {role: view.recast(spec) for role, view, spec in zip(roles(asked), script.operands, specs, strict=True)}
    operands = {
        role: given[role] if _is_usable(given[role], conversion, role) else script.scratch(inner.spec(role))
        for role in roles(inner)
    }

    def viewed(role: Role) -> tuple[View, View, View]:
        """Channels-first: the caller's tensor, the inner problem's, and the part of that which the caller's has."""
        own, whole = (channels_first(each[role], asked.data_storage) for each in (given, operands))
        starts = (0, 0, *(before if role is Role.X else 0 for before, _ in conversion.margins))
        return own, whole, whole[[slice(at, at + size) for at, size in zip(starts, own.shape, strict=False)]]

    for role in inner.input_roles:
        if operands[role] is not given[role]:
            own, whole, interior = viewed(role)
            script.copy(interior, own)
            for margin, source in _margins(conversion, whole) if role is Role.X else ():
                script.copy(margin, source)
    script.solve(inner, list(operands.values()))
    if operands[asked.output_role] is given[asked.output_role]:
        return script
    own, whole, interior = viewed(asked.output_role)
    if asked.direction is not Direction.DGRAD:
        script.copy(own, interior)
        return script
    for margin, source in reversed(list(_margins(conversion, whole))):
        script.copy(source, margin, addend=source)
    bias = bias_like(own, given[Role.BIAS], asked) if asked.bias else None
    script.copy(own, interior, bias, activation=asked.activation)
    return script


def _is_usable(given: View, conversion: Conversion, role: Role) -> bool:
    needed = conversion.inner.spec(role)
    return (given.dtype, given.shape) == (needed.dtype, needed.shape)


def _margins(conversion: Conversion, padded: View) -> Iterator[tuple[View, View]]:
    """Each part of the padding, with the part that it repeats. An axis's parts span the later axes' padding too."""
    if conversion.boundary is Boundary.ZEROS:
        return
    axes = list(zip(conversion.asked.x_size, conversion.margins, strict=True))
    # The last axis goes first, so that the later, larger copies move whole rows.
    for axis in reversed(range(len(axes))):
        outer = [slice(None)] * 2 + [slice(before, before + size) for size, (before, _) in axes[:axis]]
        size, (before, after) = axes[axis]
        for target, source in repetitions(conversion.boundary, size, before, after):
            yield padded[[*outer, target]], padded[[*outer, source]]
