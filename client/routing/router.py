"""Takes a call to where its resident tensors live, and brings there those that are elsewhere or lost."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from convserve.client.calls.call import TensorCall
from convserve.client.calls.remote_tensor import Lease, RemoteTensor
from convserve.client.common.deadline import Deadline
from convserve.client.routing.server_pool import ElsewhereError, Fleet, Server
from convserve.core.errors import TensorNotFoundError, UnavailableError
from convserve.protos.v1 import convserve_pb2 as pb

if TYPE_CHECKING:
    from convserve.client.api import Client

_MOST_RESTORATIONS = 3
_LONGEST_WAIT_SECONDS = 60


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_address = {server.address: server for server in fleet.servers}
        # By process id. So that threads which miss one tensor do not each upload it.
        self._restoring: dict[int, threading.Lock] = {}

    def run(self, call: TensorCall, client: "Client") -> dict[str, Any]:
        server, made = self._fleet.persist(partial(self._choose, call), partial(self._attempt, call), call.timeout)
        return made.finish(lambda message, spec: RemoteTensor(client, _hold(server, message), spec))

    def holder(self, lease: Lease) -> Server:
        return self._by_address.get(lease.address, self._fleet.servers[0])

    def _choose(self, call: TensorCall, failed: Sequence[Server]) -> Server:
        fleet = self._fleet
        if len(fleet.servers) == 1:
            return fleet.servers[0]
        for tensor in sorted(call.resident.values(), key=lambda each: (each._copy is not None, -each.nbytes)):
            holder = self._by_address.get(tensor._lease.address)
            if holder and not (holder.is_down and tensor._copy is not None):
                return holder
        return fleet.home(failed) if call.keep or call.resident else fleet.pick(failed)

    def _attempt(self, call: TensorCall, server: Server, deadline: Deadline) -> tuple[Server, TensorCall]:
        restorations = 0
        while True:
            made = call.with_operands(self._stand_ins(call, server, deadline)) if call.resident else call
            try:
                server.connection.run(made, deadline)
                return server, made
            except TensorNotFoundError:
                restorations += 1
                if restorations > _MOST_RESTORATIONS or not self._restore_missing(made, server, deadline):
                    raise

    def _stand_ins(self, call: TensorCall, server: Server, deadline: Deadline) -> dict[str, Any]:
        """Arrays, by name, for the tensors on other servers."""
        arrays: dict[str, Any] = {}
        # A client of one server may know it by another name than the tensor's own client does.
        if len(self._by_address) > 1:
            for name, tensor in call.resident.items():
                lease = tensor._lease
                if lease.address == server.address:
                    continue
                holder = self._by_address.get(lease.address)
                if tensor._copy is None:
                    arrays[name] = _fetch_once(tensor, holder or tensor._client._dispatcher.holder(lease), deadline)
                elif holder and holder.is_down:
                    self._restore(tensor, lease, server, deadline)
                else:
                    arrays[name] = tensor._copy
        return arrays

    def _restore_missing(self, call: TensorCall, server: Server, deadline: Deadline) -> bool:
        """False if one that is missing cannot be restored."""
        if all(tensor._copy is None for tensor in call.resident.values()):
            return False
        request = pb.RenewRequest(ids=[lease.id for lease in call.leases.values()])
        unknown = server.connection.channel.unary("Renew", request, pb.RenewReply, deadline).unknown_ids
        missing = [(call.resident[name], lease) for name, lease in call.leases.items() if lease.id in unknown]
        if not missing or any(tensor._copy is None for tensor, _ in missing):
            return False
        for tensor, lease in missing:
            self._restore(tensor, lease, server, deadline)
        return True

    def _restore(self, tensor: RemoteTensor, stale: Lease, server: Server, deadline: Deadline) -> None:
        lock = self._restoring.setdefault(os.getpid(), threading.Lock())
        # It is only a courtesy, so a thread does not wait long for it.
        has_lock = lock.acquire(timeout=min(deadline.remaining() or _LONGEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS))
        try:
            if tensor._lease is stale and (copy := tensor._copy) is not None:
                put = TensorCall("put", {"tensor": copy}, None, {"keep": True})
                server.connection.run(put, deadline)
                lease = put.finish(lambda message, spec: _hold(server, message))["put"]
                # Unless it was freed meanwhile.
                if tensor._copy is not None:
                    tensor._lease = lease
        finally:
            if has_lock:
                lock.release()


def _fetch_once(tensor: RemoteTensor, holder: Server, deadline: Deadline) -> Any:
    call = TensorCall("fetch", {"tensor": tensor}, None, {})
    try:
        holder.connection.run(call, deadline)
    except UnavailableError as error:
        holder.mark_down()
        raise ElsewhereError(f"an operand's own server does not answer: {error}") from None
    return call.finish(lambda message, spec: None)["fetch"]


def _hold(server: Server, message: pb.Tensor) -> Lease:
    server.connection.home_device = message.device
    return server.leases.hold(message.id, message.lease_seconds)
