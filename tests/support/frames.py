"""Messages as a client with no SDK writes and reads them."""

import numpy as np

from convserve.protos.v1 import convserve_pb2 as pb

F32 = pb.DTYPE_FLOAT32


def inline(array):
    return pb.Tensor(dtype=F32, shape=array.shape, data=array.tobytes())


def chunked(array):
    return pb.Tensor(dtype=F32, shape=array.shape, chunked=True)


def start(request_id, x, w, **more):
    return pb.ClientFrame(request_id=request_id, request=pb.Request(forward={"x": x, "w": w}, **more))


def outcomes(frames):
    """By request id: an array, or an Error."""
    shapes, results = {}, {}
    for frame in frames:
        if frame.HasField("error"):
            results[frame.request_id] = frame.error
        elif frame.HasField("reply"):
            shapes[frame.request_id], results[frame.request_id] = frame.reply.tensor.result.shape, frame.first_chunk
        else:
            results[frame.request_id] += frame.chunk
    return results | {key: np.frombuffer(results[key], "f4").reshape(shape) for key, shape in shapes.items()}
