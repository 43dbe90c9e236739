"""Sends a call to the server that holds its resident tensors, after moving or restoring any that are not there."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from convserve.client.calls.call import TensorCall
from convserve.client.calls.gpu_call import new_call
from convserve.client.calls.prepare import Keywords
from convserve.client.calls.remote_tensor import Lease, RemoteTensor
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.routing.server_pool import OtherServerError, Server, ServerPool
from convserve.core.dtypes import Array
from convserve.core.errors import TensorNotFoundError, TooLargeError, UnavailableError
from convserve.protos.v1 import convserve_pb2 as pb

_MAX_RESTORES = 3
_MAX_LOCK_WAIT_SECONDS = 60


class TensorRouter:
    """Runs one client's tensor calls, and is the `TensorOwner` of their kept results."""

    def __init__(self, config: ClientConfig) -> None:
        self.pool = ServerPool(config)
        self._by_address = {server.address: server for server in self.pool.servers}
        # By process id. The lock keeps threads that find one tensor lost from each uploading it.
        self._restore_locks: dict[int, threading.Lock] = {}

    def call(self, op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> dict[str, Any]:
        """Takes what `TensorCall` does, and returns the results by name."""
        return self.run(new_call(op, operands, argument, keywords))

    def run(self, call: TensorCall) -> dict[str, Any]:
        server, sent = self.pool.with_retries(partial(self._choose, call), partial(self._attempt, call), call.timeout)
        return sent.finish(lambda message, spec: RemoteTensor(self, _lease_for(server, message), spec))

    def fetch(self, tensor: RemoteTensor, out: Array | None, timeout: float | None) -> Array:
        if len(self._by_address) > 1 and tensor._lease.address not in self._by_address and tensor._owner is not self:
            return tensor._owner.fetch(tensor, out, timeout)
        array: Array = self.call("fetch", {"tensor": tensor}, None, {"out": out, "timeout": timeout})["fetch"]
        return array

    def fetch_once(self, tensor: RemoteTensor, deadline: Deadline) -> Any:
        call, server = TensorCall("fetch", {"tensor": tensor}, None, {}), self._server_of(tensor._lease)
        try:
            server.connection.run(call, deadline)
        except UnavailableError as error:
            server.mark_down()
            raise OtherServerError(f"an operand's own server does not answer: {error}") from None
        return call.finish(lambda message, spec: None)["fetch"]

    def free(self, lease: Lease) -> None:
        self._server_of(lease).leases.free([lease.id])

    def free_later(self, lease: Lease) -> None:
        self._server_of(lease).leases.free_later(lease.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pool.config,)

    def _server_of(self, lease: Lease) -> Server:
        return self._by_address.get(lease.address, self.pool.servers[0])

    def _choose(self, call: TensorCall, failed: Sequence[Server]) -> Server:
        pool = self.pool
        if len(pool.servers) == 1:
            return pool.servers[0]
        # Follow the tensor that is hardest to move: one with no backup, and then the largest.
        for tensor in sorted(call.resident.values(), key=lambda each: (each._backup is not None, -each.nbytes)):
            holder = self._by_address.get(tensor._lease.address)
            if holder and not (holder.is_down and tensor._backup is not None):
                return holder
        return pool.home(failed) if call.keep or call.resident else pool.pick(failed)

    def _attempt(self, call: TensorCall, server: Server, deadline: Deadline) -> tuple[Server, TensorCall]:
        restores, has_waited = 0, False
        while True:
            sent = call.with_operands(self._gather_operands(call, server, deadline)) if call.resident else call
            try:
                server.connection.run(sent, deadline)
                return server, sent
            except TensorNotFoundError:
                restores += 1
                if restores > _MAX_RESTORES or not self._restore_missing(sent, server, deadline):
                    raise
            except TooLargeError:
                # Dropped tensors are freed in the background, and may still have taken the room.
                if has_waited or not (call.keep and server.leases.wait_for_frees()):
                    raise
                has_waited = True

    def _gather_operands(self, call: TensorCall, server: Server, deadline: Deadline) -> dict[str, Array]:
        """Arrays, by name, to send in place of the operands that are resident on other servers."""
        arrays: dict[str, Array] = {}
        # A client of one server compares no addresses: the tensor's own client may know that server by another name.
        if len(self._by_address) > 1:
            for name, tensor in call.resident.items():
                lease = tensor._lease
                if lease.address == server.address:
                    continue
                holder = self._by_address.get(lease.address)
                if tensor._backup is None:
                    arrays[name] = (self if holder else tensor._owner).fetch_once(tensor, deadline)
                elif holder and holder.is_down:
                    self._restore(tensor, lease, server, deadline)
                else:
                    arrays[name] = tensor._backup
        return arrays

    def _restore_missing(self, call: TensorCall, server: Server, deadline: Deadline) -> bool:
        """Uploads again the operands that the server has lost. Returns False if one of them has no backup."""
        if all(tensor._backup is None for tensor in call.resident.values()):
            return False
        request = pb.RenewRequest(ids=[lease.id for lease in call.leases.values()])
        unknown = server.channel.unary("Renew", request, pb.RenewReply, deadline).unknown_ids
        missing = [(call.resident[name], lease) for name, lease in call.leases.items() if lease.id in unknown]
        if not missing or any(tensor._backup is None for tensor, _ in missing):
            return False
        for tensor, lease in missing:
            self._restore(tensor, lease, server, deadline)
        return True

    def _restore(self, tensor: RemoteTensor, stale: Lease, server: Server, deadline: Deadline) -> None:
        lock = self._restore_locks.setdefault(os.getpid(), threading.Lock())
        # The lock only saves duplicate uploads, so a thread that cannot get it in time goes on without it.
        has_lock = lock.acquire(timeout=min(deadline.remaining() or _MAX_LOCK_WAIT_SECONDS, _MAX_LOCK_WAIT_SECONDS))
        try:
            if tensor._lease is stale and (backup := tensor._backup) is not None:
                put = TensorCall("put", {"tensor": backup}, None, {"keep": True})
                server.connection.run(put, deadline)
                lease = put.finish(lambda message, spec: _lease_for(server, message))["put"]
                # The tensor may have been freed during the upload.
                if tensor._backup is not None:
                    tensor._lease = lease
        finally:
            if has_lock:
                lock.release()


def _lease_for(server: Server, message: pb.Tensor) -> Lease:
    server.connection.home_device = message.device
    return server.leases.add(message.id, message.lease_seconds)
