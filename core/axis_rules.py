"""Matches a call's stride, dilation and padding with its spatial axes."""

from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import ConvSettings, PaddingMode

# Vendor libraries hold strides, dilations and padding in 32 bits.
MAX_STEP = 2**31 - 1

Padding = tuple[tuple[int, int], ...]


def per_axis(name: str, values: Shape, rank: int, minimum: int) -> Shape:
    if len(values) not in (1, rank):
        raise InvalidArgumentError(f"{name} is {values}; give one value, or {rank}: one per spatial axis")
    if not all(minimum <= value <= MAX_STEP for value in values):
        shown = values[0] if len(values) == 1 else values
        raise InvalidArgumentError(f"{name} is {shown}; each value must be from {minimum} to {MAX_STEP}")
    return values * (rank // len(values))


def steps_of(settings: ConvSettings, rank: int) -> tuple[Shape, Shape]:
    return per_axis("stride", settings.stride, rank, 1), per_axis("dilation", settings.dilation, rank, 1)


def padding_of(settings: ConvSettings, x_size: Shape, w_size: Shape) -> Padding:
    given, rank = settings.padding, len(w_size)
    if isinstance(given, PaddingMode):
        axes = zip(x_size, w_size, *steps_of(settings, rank), strict=True)
        return tuple(_padding_by_rule(given, size, d * (k - 1), stride) for size, k, stride, d in axes)
    if given and isinstance(given[0], tuple):
        if len(given) != rank:
            raise InvalidArgumentError(f"padding is {given}; give {rank} pairs, one per spatial axis")
        starts, ends = zip(*given, strict=True)
    elif len(given) == 2 * rank:
        starts, ends = given[:rank], given[rank:]
    elif len(given) in (1, rank):
        starts = ends = given
    else:
        raise InvalidArgumentError(
            f"padding is {given}; give one value, {rank} (one per spatial axis) "
            f"or {2 * rank} (all starts, then all ends)"
        )
    return tuple(zip(per_axis("padding", starts, rank, 0), per_axis("padding", ends, rank, 0), strict=True))


def _padding_by_rule(mode: PaddingMode, size: int, reach: int, stride: int) -> tuple[int, int]:
    if mode.is_same:
        total = max(reach - (size - 1) % stride, 0)
        before = (total + (mode is PaddingMode.SAME_LOWER)) // 2
        return before, total - before
    return (reach, reach) if mode is PaddingMode.FULL else (0, 0)


def is_same(settings: ConvSettings) -> bool:
    return isinstance(settings.padding, PaddingMode) and settings.padding.is_same


def transposed_size(
    in_size: Shape, w_size: Shape, output_padding: Shape, settings: ConvSettings
) -> tuple[Shape, Padding]:
    """The size of a transposed convolution's result, and the padding with which it convolves to `in_size`."""
    stride, dilation = steps_of(settings, len(w_size))
    extra = per_axis("output_padding", output_padding, len(w_size), 0)
    if any(more >= max(s, d) for more, s, d in zip(extra, stride, dilation, strict=True)):
        raise InvalidArgumentError(
            f"output_padding is {extra}; it must be smaller than the stride {stride} "
            f"or the dilation {dilation} on each axis"
        )
    upsampled = tuple(size * s for size, s in zip(in_size, stride, strict=True))
    given = padding_of(settings, upsampled, w_size)
    if is_same(settings):
        if any(extra):
            raise InvalidArgumentError(f"output_padding is {extra}; with padding 'same' it must be 0")
        return upsampled, given
    sizes, padding = [], []
    for size, k, s, d, (before, after), more in zip(in_size, w_size, stride, dilation, given, extra, strict=True):
        sizes.append((size - 1) * s + d * (k - 1) + 1 - before - after + more)
        # Whole strides of output padding would add rows to y, so they come off the padding.
        padding.append((before, after - more // s * s))
    if min(sizes) < 1:
        raise InvalidArgumentError(f"padding is {given}, which leaves a result of size {tuple(sizes)}")
    return tuple(sizes), tuple(padding)
