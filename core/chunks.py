"""Chunk frames of the Exchange stream, without the copies that protobuf's codec would make.

`ClientFrame` and `ServerFrame` number `request_id` and `chunk` alike, so one codec serves both.
The bytes are ordinary protobuf.
"""

from collections import deque
from collections.abc import Iterable

from convserve.core.errors import InvalidArgumentError

CHUNK_BYTES = 2**20

_ID_TAG = b"\x08"
_CHUNK_TAG = b"\x1a"


def encode_chunk(request_id: int, payload: memoryview) -> bytes:
    return b"".join((_ID_TAG, _varint(request_id), _CHUNK_TAG, _varint(payload.nbytes), payload))


def decode_chunk(frame: bytes) -> tuple[int, memoryview] | None:
    """The id and payload of a frame laid out as `encode_chunk` does; None leaves it to protobuf."""
    request_id, position = _read_field(frame, 0, _ID_TAG)
    if position:
        length, position = _read_field(frame, position, _CHUNK_TAG)
        if position and position + length == len(frame):
            return request_id, memoryview(frame)[position:]
    return None


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_field(frame: bytes, position: int, tag: bytes) -> tuple[int, int]:
    """The varint after `tag` and the position after that, or position 0 if it is not there."""
    if frame.startswith(tag, position):
        value = 0
        # Lengths have at most five bytes. Longer ids are rare, and protobuf reads them.
        for index, byte in enumerate(frame[position + 1 : position + 6]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 2
    return 0, 0


class Assembler:
    """Pours chunks, cut anywhere, into a sequence of byte buffers."""

    def __init__(self, buffers: Iterable[memoryview]) -> None:
        self._unfilled = deque(buffer for buffer in buffers if buffer.nbytes)
        self.missing = sum(buffer.nbytes for buffer in self._unfilled)

    def pour(self, chunk: memoryview) -> None:
        if chunk.nbytes > self.missing:
            raise InvalidArgumentError(
                f"a chunk has {chunk.nbytes} bytes, but the chunked tensors lack only {self.missing}"
            )
        self.missing -= chunk.nbytes
        while chunk.nbytes:
            buffer = self._unfilled.popleft()
            count = min(buffer.nbytes, chunk.nbytes)
            buffer[:count] = chunk[:count]
            chunk = chunk[count:]
            if count < buffer.nbytes:
                self._unfilled.appendleft(buffer[count:])
