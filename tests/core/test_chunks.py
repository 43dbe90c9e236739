"""The hand-written frame codec, against protobuf's own."""

from contextlib import suppress

from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.core.chunks import Assembler, decode_frame, encode_chunk, encode_head
from convserve.protos.v1 import convserve_pb2 as pb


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
        assembler.write(memoryview(payload[start:end]))
    assert (buffers, assembler.missing) == (tensors, 0)
