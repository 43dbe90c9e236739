"""The chunk codec, staging and device memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve.core.chunks import Assembler, decode_chunk, encode_chunk
from convserve.core.errors import TooLargeError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.engines.base import ALIGNMENT, OutOfMemoryError
from convserve.server.memory import DeviceMemory
from convserve.server.metrics import Metrics
from convserve.server.staging import Staging
from tests.support.inprocess import cpu_engine


@given(st.integers(1, 2**64 - 1), st.binary(max_size=300))
def test_chunk_frames_are_protobufs_own_bytes(request_id, payload):
    frame = encode_chunk(request_id, memoryview(payload))
    for kind in (pb.ClientFrame, pb.ServerFrame):
        assert frame == kind(request_id=request_id, chunk=payload).SerializeToString()
    assert decode_chunk(frame) == ((request_id, payload) if request_id < 2**35 else None)


@given(st.lists(st.sampled_from(b"\x08\x1a\x00\x01\x02\x80\xff\x12"), max_size=7).map(lambda rest: bytes([8, *rest])))
def test_quick_decoder_accepts_nothing_that_protobuf_reads_otherwise(frame):
    if decoded := decode_chunk(frame):
        parsed = pb.ClientFrame.FromString(frame)
        assert decoded == (parsed.request_id, parsed.chunk)


@given(st.lists(st.binary(max_size=20), max_size=5), st.lists(st.integers(0, 100), max_size=6))
def test_chunks_may_be_cut_anywhere(tensors, cuts):
    buffers, payload = [bytearray(len(tensor)) for tensor in tensors], b"".join(tensors)
    assembler = Assembler(map(memoryview, buffers))
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        assembler.pour(memoryview(payload[start:end]))
    assert (buffers, assembler.missing) == (tensors, 0)


@given(st.lists(st.one_of(st.integers(0, 6000), st.integers(-9, -1)), max_size=40))
def test_staging_never_hands_out_a_byte_twice_and_heals(moves):
    staging, held = Staging(arena_bytes=16384, limit=10**6), []
    for stamp, move in enumerate(moves):
        if move >= 0:
            (buffer,) = staging.acquire([move])
            assert buffer.address % ALIGNMENT == 0
            buffer.view[:] = bytes([stamp]) * move
            held.append((buffer, stamp))
        elif held:
            staging.release([held.pop(move % len(held))[0]])
        assert all(buffer.view == bytes([stamp]) * buffer.nbytes for buffer, stamp in held)
    staging.release([buffer for buffer, _ in held])
    assert staging.held_bytes == 0
    assert staging.acquire([staging.arena.nbytes])[0].region is staging.arena


def test_idle_blocks_are_released_before_a_request_is_refused():
    engine = cpu_engine()
    allocate = engine.allocate

    def allocate_one_block(nbytes):
        if engine._blocks:
            raise OutOfMemoryError
        return allocate(nbytes)

    engine.allocate = allocate_one_block
    memory = DeviceMemory(engine, Metrics())
    memory.give_back(memory.borrow(1000))
    assert memory.borrow(5000).nbytes >= 5000
    with pytest.raises(TooLargeError, match="cannot spare"):
        memory.borrow(1000)
