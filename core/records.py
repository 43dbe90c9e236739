"""The binary records of direct calls and TCP lanes. docs/protocol.md describes them."""

import struct
from collections.abc import Iterable, Sequence

# The timeout in seconds, the handle, and the sizes of the body and of the tensors that follow it.
# On a lane with stripes no tensors follow, and the last is the size of their chunks.
CALL = struct.Struct("<dIII")
# On a direct socket this comes first: the sender's time.monotonic().
SENT_AT = struct.Struct("<d")
# A region's number, and an offset in it.
SPAN = struct.Struct("<QQ")
# A status, and the size of the body.
ANSWER = struct.Struct("<II")
# Ends a TCP lane's handshake, ahead of the ticket: the lane's name, whether this is a stripe, and the ticket's size.
JOIN = struct.Struct("<16s?H")

# The call has run. The body has the ids of the results that were kept.
OK = 0
# The call must be sent again as a Request, which also gets the cause if there is an error.
DECLINED = 1
# As DECLINED, and the direct socket takes no more calls.
CLOSED = 2
# The body is a ServerFrame.
FRAME = 3

SPAN_ALIGNMENT = 256
# CUDA exports memory in pages of this size.
GPU_REGION_MULTIPLE = 2 * 2**20
MAX_RECORD_BYTES = 2**14
MAX_REQUEST_BYTES = 2**16
# The handles that one lane may use. A new one replaces the oldest.
MAX_HANDLES = 256
# What one call's operands and results may take on a TCP lane that has no stripes.
MAX_UNSTRIPED_BYTES = 4 * 2**20
MIN_STRIPE_CHUNK_BYTES, MAX_STRIPE_CHUNK_BYTES = 2**16, MAX_UNSTRIPED_BYTES


def call_record(handle: int, timeout: float | None, body: bytes, tensor_bytes: int = 0) -> bytes:
    return CALL.pack(timeout or 0, handle, len(body), tensor_bytes) + body


def answer_record(status: int, body: bytes = b"") -> bytes:
    return ANSWER.pack(status, len(body)) + body


def pack_spans(spans: Iterable[tuple[int, int]]) -> bytes:
    return b"".join([SPAN.pack(*span) for span in spans])


def pack_ids(ids: Sequence[str]) -> bytes:
    return " ".join(ids).encode()


def unpack_ids(body: bytes) -> list[str]:
    return body.decode(errors="replace").split()
