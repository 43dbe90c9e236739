"""Checks the places in shared memory that a client names for a call's tensors."""

from collections.abc import Callable, Sequence

from convserve.core.errors import InvalidArgumentError
from convserve.core.records import SPAN_ALIGNMENT
from convserve.server.ipc.worker_protocol import Span


def check_spans(
    spans: Sequence[Span], sizes: Sequence[int], operands: int, region_bytes: Callable[[int], int | None]
) -> None:
    """The first `operands` spans are inputs, the rest results. `region_bytes` is None for a region of another's."""
    for index, (region, offset) in enumerate(spans):
        if (nbytes := region_bytes(region)) is None:
            raise InvalidArgumentError(f"a span names region {region}, which this client has not mapped")
        end = offset + sizes[index]
        if offset % SPAN_ALIGNMENT or end > nbytes:
            raise InvalidArgumentError(
                f"a span of {sizes[index]} bytes starts at {offset}; it must start at a multiple of "
                f"{SPAN_ALIGNMENT}, and end within its region's {nbytes} bytes"
            )
        if index < operands:
            continue
        for earlier in range(index):
            other, start = spans[earlier]
            if other == region and max(start, offset) < min(start + sizes[earlier], end):
                raise InvalidArgumentError("the span of a result overlaps another span")
