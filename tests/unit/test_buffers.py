"""The chunk codec, staging and device memory."""

from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.core.chunks import Assembler, decode_frame, encode_chunk, encode_head
from convserve.core.errors import TooLargeError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.common.alignment import ALIGNMENT
from convserve.server.engines.base import OutOfMemoryError
from convserve.server.ipc.arena import Arena
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from tests.support.inprocess import CpuEngine


@given(st.integers(1, 2**64 - 1), st.binary(max_size=300), st.booleans())
def test_frames_are_protobufs_own_bytes(request_id, payload, omit_stats):
    request, view = pb.Request(omit_stats=omit_stats), memoryview(payload)
    head = request.SerializeToString()
    chunk, first = encode_chunk(request_id, view), encode_head(request_id, head, view[:9], view[9:])
    for kind in (pb.ClientFrame, pb.ServerFrame):
        assert chunk == kind(request_id=request_id, chunk=payload).SerializeToString()
    assert first == pb.ClientFrame(request_id=request_id, request=request, first_chunk=payload).SerializeToString()
    assert encode_head(1, b"", view) == pb.ServerFrame(request_id=1, reply={}, first_chunk=payload).SerializeToString()
    for frame, expected in ((chunk, None), (first, head)):
        assert decode_frame(frame) == ((request_id, expected, payload) if request_id < 2**35 else None)


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(b"\x08\x1a\x00\x01\x02\x80\xff\x12\x2a\x50"), max_size=8), st.sampled_from(b"\x12\x1a"))
def test_quick_decoder_accepts_nothing_that_protobuf_reads_otherwise(rest, tag):
    frame = bytes([8, 1, tag, *rest])
    if decoded := decode_frame(frame):
        _, head, chunk = decoded
        with suppress(DecodeError):
            content = {"chunk": bytes(chunk)}
            if head is not None:
                content = {"request": pb.Request.FromString(head), "first_chunk": bytes(chunk)}
            assert pb.ClientFrame.FromString(frame) == pb.ClientFrame(request_id=1, **content)


@given(st.lists(st.binary(max_size=20), max_size=5), st.lists(st.integers(0, 100), max_size=6))
def test_chunks_may_be_cut_anywhere(tensors, cuts):
    buffers, payload = [bytearray(len(tensor)) for tensor in tensors], b"".join(tensors)
    assembler = Assembler(map(memoryview, buffers))
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        assembler.pour(memoryview(payload[start:end]))
    assert (buffers, assembler.missing) == (tensors, 0)


@given(st.lists(st.one_of(st.integers(0, 60_000), st.integers(-9, -1)), max_size=40))
def test_arena_never_hands_out_a_byte_twice_and_heals(moves):
    arena, held = Arena(2**18), []
    view = arena.region.view
    for stamp, move in enumerate(moves):
        if move >= 0 and (offset := arena.allocate(move)) is not None:
            assert offset % ALIGNMENT == 0
            view[offset : offset + move] = bytes([stamp]) * move
            held.append((offset, move, stamp))
        elif held:
            arena.free(*held.pop(move % len(held))[:2])
        assert all(view[offset : offset + size] == bytes([stamp]) * size for offset, size, stamp in held)
    for offset, size, _ in held:
        arena.free(offset, size)
    assert (arena.allocate(2**18), arena.allocate(1)) == (0, None)


def test_idle_blocks_are_released_before_a_request_is_refused():
    engine = CpuEngine()
    allocate = engine.device.allocate

    def allocate_one_block(nbytes):
        if engine.device._blocks:
            raise OutOfMemoryError
        return allocate(nbytes)

    engine.device.allocate = allocate_one_block
    memory = MemoryPool(engine.device, DeviceMetrics())
    memory.release(memory.acquire(1000))
    assert memory.acquire(5000).nbytes >= 5000
    with pytest.raises(TooLargeError, match="cannot spare"):
        memory.acquire(1000)


def test_arena_tells_a_new_front_end_what_the_last_one_left():
    arena, taken = Arena(2**18), []
    for row in (0, 41, 0, 0, 1):
        arena.take_row(row)
        taken.append(arena.allocate(20_000))
    assert arena.take_row(0) == [(taken[0], 2**15), (taken[2], 2**16)]
    assert (arena.take_row(41), arena.take_row(2)) == ([(taken[1], 2**15)], [])


def test_memory_that_is_in_use_between_two_releases_is_kept():
    metrics = DeviceMetrics()
    memory = MemoryPool(CpuEngine().device, metrics)
    for block in [memory.acquire(1024) for _ in range(3)] + [memory.acquire(4096)]:
        memory.release(block)
    memory.workspace(2**20)
    for _ in range(3):
        memory.release_unneeded()
        memory.release(memory.acquire(1024))
        memory.workspace(2**16)
    assert (metrics.allocated_bytes.total(), metrics.allocations.total()) == (1024 + 2**16, 6)
