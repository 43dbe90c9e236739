"""What a front end and a worker send each other, pickled, over the socket between them.

A front end sends (op, call id, *arguments). The worker answers with (call id, outcome), except to CANCEL, UNMAP,
PREPARE and CLOSE.
"""

from enum import IntEnum, auto
from typing import NamedTuple

from convserve.core.dtypes import TensorSpec

# A shared region's number, and an offset in it.
Span = tuple[int, int]
# Where an operand or a result is: the id of a resident tensor, or a span of a region.
OperandRef = str | Span
# The number of the region that every process has from the start.
ARENA = 0
# Each client on this host has a number, which its regions bear. This one stands for the front end itself.
FRONTEND = 0


class DirectCaller(NamedTuple):
    """Who is at the other end of a direct socket."""

    # Its calls may name only this client's regions.
    client: int
    identity: str
    # Names its calls in the log.
    lane_id: str


class PreparedTask(NamedTuple):
    """What a handle stands for. A call gives a span for each of `buffer_sizes`, and an id for each resident spec."""

    op: str
    # Pickled.
    task: bytes
    buffer_sizes: list[int]
    input_buffer_count: int
    resident_specs: tuple[TensorSpec, ...]
    # For each of the task's operands, its position among the spans and then the ids.
    operands: list[int]
    keeps: bool
    # Received and sent.
    transferred_bytes: tuple[int, int]
    # A program's name, and the state of its file when the call was validated.
    program: str
    program_stamp: tuple[int, ...]
    # As the metrics name it.
    route: str


class WorkerOp(IntEnum):
    RUN = auto()  # The pickled task, its operands, then the fields of its `TaskContext`.
    CANCEL = auto()  # Has the call id of a RUN, whose outcome is then None unless it has begun.
    MAP = auto()  # A region's number, its size, and its client. The region's descriptor comes along.
    EXPORT = auto()  # As MAP, for new device memory. A socket comes along, on which its descriptor is sent back.
    UNMAP = auto()  # A region's number.
    FREE = auto()  # Tensor ids, and their owner.
    RENEW = auto()  # Tensor ids, and their owner. The outcome is the ids that the worker does not know.
    OPEN = auto()  # A `DirectCaller`, with its socket's descriptor. The outcome comes once that socket has closed.
    PREPARE = auto()  # Has the call id of an OPEN. A handle, and its `PreparedTask`.
    CLOSE = auto()  # Has the call id of an OPEN. Whether a call that is waiting may still run.
