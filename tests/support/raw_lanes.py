"""Lanes as a client with no SDK would use them, right or wrong."""

import mmap
import os
import socket
import time

import numpy as np

from convserve.client.transport.shm_lane import ShmLane
from convserve.client.transport.tcp_lane import Endpoint
from convserve.core.records import ANSWER, FRAME, SENT_AT, call_record, pack_spans
from convserve.protos.v1 import convserve_pb2 as pb

# A convolution with this x and a resident w of one element multiplies x by that element.
X = np.arange(128, dtype="f4").reshape(1, 1, 128)


def scaling(w_id, x=X, **more):
    tensor = {"dtype": pb.DTYPE_FLOAT32, "shape": x.shape, "chunked": True}
    policy = {"precision": "PRECISION_DIRECT", "tuning": "TUNING_OFF"}
    return pb.Request(forward={"x": tensor, "w": {"id": w_id}, "policy": policy}, omit_stats=True, **more)


class RawDirect:
    """A direct socket, with a handle for `scaling`, and a region of 4 KiB that starts with X."""

    def __init__(self, offer, w_id):
        self.lane, self.w_id = ShmLane(offer, None), w_id
        self.region, descriptor = self.lane.map(4096, None)
        self.memory = np.frombuffer(mmap.mmap(descriptor, 4096), "f4")
        os.close(descriptor)
        self.memory[:128] = X.ravel()
        self.spans = [(self.region, 0), (self.region, 512)]
        operand, result = ({"region": region, "offset": offset} for region, offset in self.spans)
        request = scaling(w_id, operands=[operand], results=[result], wants_handle=True)
        self.handle = self.lane.exchange(request.SerializeToString(), None).handle
        self.socket = self.lane._direct.connection
        self.socket.settimeout(20)

    def record(self, spans=None, w_id=None, handle=None, timeout=None):
        body = pack_spans(self.spans if spans is None else spans) + (self.w_id if w_id is None else w_id).encode()
        return SENT_AT.pack(time.monotonic()) + call_record(handle or self.handle, timeout, body)

    def status_of(self, record):
        self.socket.sendall(record)
        return ANSWER.unpack_from(self.socket.recv(4096))[0]


class RawTcp:
    def __init__(self, offer, stripes=0):
        endpoint, name = Endpoint("", socket.AF_INET, ("127.0.0.1", offer.tcp.port), offer, None), os.urandom(16)
        self.socket, *self.stripes = (endpoint.join(name, index > 0) for index in range(1 + stripes))
        self.socket.expires_at = time.monotonic() + 60

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in (self.socket, *self.stripes):
            each.connection.close()

    def answer(self):
        """A ServerFrame, or else the status."""
        status, nbytes = ANSWER.unpack(self.socket.receive(ANSWER.size))
        body = self.socket.receive(nbytes)
        return pb.ServerFrame.FromString(body) if status == FRAME else status

    def ask(self, request, payload=b"", tensor_bytes=None):
        nbytes = len(payload) if tensor_bytes is None else tensor_bytes
        self.socket.send(call_record(0, None, request.SerializeToString(), nbytes), payload)
        return self.answer()

    def handle_for(self, w_id, x=X):
        handle = self.ask(scaling(w_id, x, wants_handle=True), x.tobytes()).handle
        self.socket.receive(x.nbytes)
        return handle
