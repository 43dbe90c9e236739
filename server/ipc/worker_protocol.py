"""What a front end and a worker send each other, pickled, over the socket between them.

A front end sends (op, call id, *arguments). The worker answers all but CANCEL and UNMAP with (call id, outcome).
"""

from enum import IntEnum, auto

# A shared region's number, and an offset in it.
Span = tuple[int, int]
# Where an operand or a result is: the id of a resident tensor, or a span of host memory.
OperandRef = str | Span
# The number of the region that every process has from the start.
ARENA = 0


class WorkerOp(IntEnum):
    RUN = auto()  # The pickled task, its operands, then the fields of its `TaskContext`.
    CANCEL = auto()  # Has the call id of a RUN, whose outcome is then None unless it has begun.
    MAP = auto()  # A region's number, its size, and whether to pin it. The region's descriptor comes along.
    UNMAP = auto()  # A region's number.
    FREE = auto()  # Tensor ids, and their owner.
    RENEW = auto()  # Tensor ids, and their owner. The outcome is the ids that the worker does not know.
