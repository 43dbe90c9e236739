"""The handles that one lane's server has given. A call that has one is sent as a short record, and not validated."""

from convserve.client.calls.call import TensorCall
from convserve.client.calls.prepare import PreparedCall
from convserve.core.errors import error_for
from convserve.core.records import MAX_HANDLES
from convserve.protos.v1 import convserve_pb2 as pb

# Protobuf merges concatenated messages, so these can be appended to a Request.
WANTS_HANDLE = pb.Request(wants_handle=True).SerializeToString()
WANTS_DIRECT_SOCKET = pb.Request(wants_direct_socket=True).SerializeToString()


class Handles(dict[PreparedCall, tuple[int, pb.Tensor]]):
    """With each handle goes the first result of the call that got it, whose lease and device hold for later ones."""

    def add(self, call: TensorCall, handle: int) -> None:
        self.pop(call.prepared, None)
        if handle:
            if len(self) >= MAX_HANDLES:
                del self[next(iter(self))]
            self[call.prepared] = handle, call.kept[0] if call.kept else pb.Tensor()


def parse_frame(answer: bytes) -> pb.ServerFrame:
    """Raises the frame's error, if it has one."""
    frame = pb.ServerFrame.FromString(answer)
    if frame.HasField("error"):
        raise error_for(frame.error.reason, frame.error.message, frame.error.request_id)
    return frame
