"""Encodes and decodes the streams' frames, without the copies that protobuf's codec would make of their chunks.

Every kind of frame numbers its fields alike, so one codec serves all. The bytes are ordinary protobuf.
"""

from collections import deque
from collections.abc import Iterable

from convserve.core.errors import InvalidArgumentError

CHUNK_BYTES = 2**20
NO_BYTES = memoryview(b"")

_ID_TAG = b"\x08"
_HEAD_TAG = b"\x12"
_CHUNK_TAG = b"\x1a"
_FIRST_CHUNK_TAG = b"\x2a"
_MAX_SPLIT_FIELDS = 256


def encode_chunk(request_id: int, *pieces: memoryview) -> bytes:
    nbytes = sum([piece.nbytes for piece in pieces])
    return b"".join((_ID_TAG, _varint(request_id), _CHUNK_TAG, _varint(nbytes), *pieces))


def encode_head(request_id: int, head: bytes, *first_chunk: memoryview) -> bytes:
    """Encodes a first frame. `head` is a serialised Request or Reply. The first chunk may be given in pieces."""
    nbytes = sum([piece.nbytes for piece in first_chunk])
    rest: tuple[bytes | memoryview, ...] = (_FIRST_CHUNK_TAG, _varint(nbytes), *first_chunk) if nbytes else ()
    return b"".join((_ID_TAG, _varint(request_id), _HEAD_TAG, _varint(len(head)), head, *rest))


def decode_frame(frame: bytes) -> tuple[int, bytes | None, memoryview] | None:
    """Returns a frame's id, head and chunk; or None if its layout is not the encoders', so protobuf must parse it."""
    request_id, after_id = _read_field(frame, 0, _ID_TAG)
    if not after_id:
        return None
    head, tag, position = None, _CHUNK_TAG, after_id
    length, start = _read_field(frame, after_id, _HEAD_TAG)
    if start:
        head, tag, position = frame[start : start + length], _FIRST_CHUNK_TAG, start + length
        if position == len(frame):
            return request_id, head, NO_BYTES
    length, start = _read_field(frame, position, tag)
    if start and start + length == len(frame):
        return request_id, head, memoryview(frame)[start:]
    return None


def split_off(message: bytes, number: int) -> tuple[bytes, list[memoryview]]:
    """Returns a message without its repeated bytes field of this number, and that field's values, uncopied.

    A message with many fields, or with one that is not length-delimited, is returned whole for protobuf to parse.
    """
    view = memoryview(message)
    others: list[memoryview] = []
    values: list[memoryview] = []
    position = 0
    while position < len(message):
        tag = message[position]
        length, start = _read_field(message, position, bytes([tag]))
        if tag & 0x87 != 2 or not start or start + length > len(message) or len(others + values) > _MAX_SPLIT_FIELDS:
            return message, []
        if tag >> 3 == number:
            values.append(view[start : start + length])
        else:
            others.append(view[position : start + length])
        position = start + length
    return b"".join(others), values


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
    """Fills a sequence of byte buffers from chunks, whose boundaries may fall anywhere."""

    def __init__(self, buffers: Iterable[memoryview]) -> None:
        self._unfilled = deque(buffer for buffer in buffers if buffer.nbytes)
        self.missing = sum(buffer.nbytes for buffer in self._unfilled)

    def write(self, chunk: memoryview) -> None:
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
