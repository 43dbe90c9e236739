"""Sends the segments of an upload: their bytes go by shared memory if they can, and else in chunks."""

import itertools
from typing import NamedTuple

from convserve.client.calls.arrays import chunk_frames, copy_into
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import BackgroundTask, in_parallel
from convserve.client.jobs.buffers import Buffer, JobBuffers
from convserve.client.jobs.items import PackedItem, threads_for, with_checksums
from convserve.client.routing.server_pool import Server, ServerPool
from convserve.core.chunks import CHUNK_BYTES
from convserve.core.dtypes import Array
from convserve.core.errors import TensorNotFoundError
from convserve.core.messages import JOB_SERVICE
from convserve.protos.v1 import convserve_pb2 as pb


class Segment(NamedTuple):
    request: pb.SubmitRequest
    arrays: list[Array]
    # If there is one, the only array is the part of it that is in use.
    buffer: Buffer | None


class SegmentSender:
    def __init__(self, pool: ServerPool, server: Server, timeout: float | None) -> None:
        self._pool, self._server, self._timeout = pool, server, timeout
        self._buffers = JobBuffers(server.connection, pool.config)

    def prepare(self, request: pb.SubmitRequest, items: list[PackedItem], payload: list[PackedItem]) -> Segment:
        """Adds the items to the request. The payload is what the server lacks of them, and of the shared tensors."""
        in_parallel(with_checksums, items, threads_for(sum(item.nbytes for item in items)))
        request.items.extend(item.header for item in items)
        arrays = [array for item in payload for array in item.arrays]
        *starts, nbytes = itertools.accumulate((array.nbytes for array in arrays), initial=0)
        deadline = Deadline.after(self._timeout or self._pool.config.timeout)
        if nbytes <= CHUNK_BYTES or not (buffer := self._buffers.take(nbytes, deadline)):
            return Segment(request, arrays, None)

        def copy(index: int) -> None:
            array, target = arrays[index], buffer.bytes[starts[index] :]
            copy_into(target[: array.nbytes].view(array.dtype.newbyteorder("<")).reshape(array.shape), array)

        in_parallel(copy, range(len(arrays)), threads_for(nbytes))
        return Segment(request, [buffer.bytes[:nbytes]], buffer)

    def send(self, preparing: BackgroundTask[Segment]) -> pb.Job:
        segment = preparing.result()
        if segment.buffer:
            request = pb.SubmitRequest(buffer=segment.buffer.message)
            request.MergeFrom(segment.request)
            try:
                job = self._submit(request, [])
                self._buffers.give_back(segment.buffer)
                return job
            except TensorNotFoundError:
                # The server has restarted, or the connection now leads to another front end.
                self._buffers.close()
        return self._submit(segment.request, segment.arrays)

    def close(self) -> None:
        self._buffers.close()

    def _submit(self, request: pb.SubmitRequest, arrays: list[Array]) -> pb.Job:
        first = pb.SubmitFrame(number=1, request=request).SerializeToString()

        def attempt(server: Server, deadline: Deadline) -> bytes:
            frames = itertools.chain([first], chunk_frames(arrays))
            return server.channel.stream_unary(f"/{JOB_SERVICE}/SubmitJob", frames, deadline)

        return pb.Job.FromString(self._pool.on_server(self._server, attempt, self._timeout))
