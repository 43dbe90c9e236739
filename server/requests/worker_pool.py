"""The workers as one front end sees them, and which of them takes a request."""

import asyncio
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterable, Mapping

from convserve.core.errors import InvalidArgumentError, TensorLostError, UnavailableError
from convserve.server.common.config import Config
from convserve.server.ipc.worker_protocol import ARENA, WorkerOp
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.requests.worker_client import RegionFile, WorkerClient
from convserve.server.tasks import WorkerInfo, worker_id_of

_AWAITED_SECONDS = 8.0
_POLL_SECONDS = 0.1


class WorkerPool:
    def __init__(
        self, config: Config, metrics: ServerMetrics, infos: Mapping[int, WorkerInfo], for_jobs: bool = False
    ) -> None:
        # Jobs keep few tasks waiting, and take no request's place in a queue.
        self._queue_length = sys.maxsize if for_jobs else config.queue_length
        self._queued = metrics.job_tasks_queued if for_jobs else metrics.queued
        self._metrics = metrics
        # By device, its latest worker, even while it has none.
        self.infos = dict(sorted(infos.items()))
        self._by_worker_id: dict[str, WorkerClient] = {}
        # By device, the client of a worker that the supervisor has given up on but that has not exited.
        self._stuck: dict[int, list[WorkerClient]] = {}
        self._awaited_until: dict[int, float] = {}
        self._regions: dict[int, RegionFile] = {}
        self._region_numbers = itertools.count(ARENA + 1)
        self._turns = itertools.count(metrics.row)

    def add(self, info: WorkerInfo, connection: socket.socket) -> None:
        self.infos[info.device] = info
        queued = self._queued[info.device]
        self._by_worker_id[info.worker_id] = WorkerClient(connection, info, queued, self._queue_length, self._regions)

    def mark_stuck(self, device: int, why: str) -> None:
        self._stuck.setdefault(device, []).extend(self._take_workers(device))
        for worker in self._stuck[device]:
            worker.mark_stuck(why)

    def remove(self, device: int, why: str) -> None:
        for worker in (*self._take_workers(device), *self._stuck.pop(device, ())):
            worker.mark_exited(why)
            self._awaited_until[device] = time.monotonic() + _AWAITED_SECONDS

    async def wait_for_exiting_workers(self) -> None:
        while self._stuck or not all(worker.is_up for worker in self._by_worker_id.values()):
            await asyncio.sleep(_POLL_SECONDS)

    def _take_workers(self, device: int) -> list[WorkerClient]:
        worker_ids = [worker_id for worker_id, worker in self._by_worker_id.items() if worker.info.device == device]
        return [self._by_worker_id.pop(worker_id) for worker_id in worker_ids]

    def available(self) -> list[WorkerClient]:
        return [worker for worker in self._by_worker_id.values() if worker.is_up]

    def holder(self, tensor_id: str) -> WorkerClient:
        worker = self._by_worker_id.get(worker_id_of(tensor_id))
        if worker is None or not worker.is_up:
            raise TensorLostError(
                "the resident tensor was lost when its worker or server restarted, or it is another server's. "
                "Put it again; the SDK's put(..., restore=True) does that by itself"
            )
        return worker

    def pick(self, kept_bytes: int | None = None, preferred_device: int | None = None) -> WorkerClient:
        """The worker with the shortest queue, or for a kept result the most room. Equals take turns."""
        available = self.available()
        if len(available) == len(self.infos) == 1:
            return available[0]
        # A preferred device is waited for, or each fault would move its clients onto the other devices for good.
        is_away = preferred_device is not None and all(worker.info.device != preferred_device for worker in available)
        if not available or (is_away and self._is_awaited(preferred_device or 0)):
            raise UnavailableError("the worker has ended, and is being replaced; try again")
        turn = next(self._turns) % len(available)
        available = available[turn:] + available[:turn]
        if kept_bytes is None:
            return min(available, key=lambda worker: worker.queued.total())
        for worker in available:
            if worker.info.device == preferred_device and self.free_resident_bytes(worker) >= kept_bytes:
                return worker
        return max(available, key=self.free_resident_bytes)

    def _is_awaited(self, device: int) -> bool:
        is_ending = any(worker.info.device == device for worker in self._by_worker_id.values())
        return is_ending or time.monotonic() < self._awaited_until.get(device, 0.0)

    def free_resident_bytes(self, worker: WorkerClient) -> int:
        held = self._metrics.devices[worker.info.device].resident_bytes.total()
        return worker.info.limits.resident_bytes - int(held)

    async def call_holders(self, op: WorkerOp, tensor_ids: Iterable[str], owner: str) -> list[str]:
        """Sends `op` to the worker that holds each tensor. Returns the ids that no worker knows."""
        groups: dict[str, list[str]] = {}
        for tensor_id in tensor_ids:
            groups.setdefault(worker_id_of(tensor_id), []).append(tensor_id)

        async def unknown_among(worker: WorkerClient | None, ids: list[str]) -> list[str]:
            try:
                return await worker.call(op, ids, owner) if worker and worker.is_up else ids
            except UnavailableError:
                return ids

        asked = [
            unknown_among(worker, groups.pop(worker_id))
            for worker_id, worker in self._by_worker_id.items()
            if worker_id in groups
        ]
        return list(itertools.chain(*await asyncio.gather(*asked), *groups.values()))

    def on_gpu(self, uuid: bytes) -> WorkerClient:
        for worker in self.available():
            if worker.info.gpu_uuid == uuid.hex():
                return worker
        if any(info.gpu_uuid == uuid.hex() for info in self.infos.values()):
            raise UnavailableError("the worker has ended, and is being replaced; try again")
        raise InvalidArgumentError("map_gpu is none of the gpus in AttachReply")

    def new_region_number(self) -> int:
        return next(self._region_numbers)

    def add_region(self, descriptor: int, nbytes: int, client: int) -> int:
        """Takes the descriptor over, and returns the region's number."""
        region = self.new_region_number()
        self._regions[region] = RegionFile(descriptor, nbytes, client)
        return region

    def drop_region(self, region: int) -> None:
        """Closes a region, which no task may still be using."""
        os.close(self._regions.pop(region).descriptor)
        for worker in self._by_worker_id.values():
            worker.unmap(region)
