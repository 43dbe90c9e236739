"""The workers as one front end sees them, and which of them takes a request."""

import asyncio
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterable, Mapping

from convserve.core.errors import TensorLostError, UnavailableError
from convserve.server.common.config import Config
from convserve.server.ipc.messages import Facts
from convserve.server.metrics.registry import Metrics
from convserve.server.requests.worker_client import Link, Mappable
from convserve.server.tasks import ARENA, Ask, epoch_in

_AWAITED_SECONDS = 8.0
_POLL_SECONDS = 0.1


class Crew:
    def __init__(self, config: Config, metrics: Metrics, facts: Mapping[int, Facts], for_batch: bool = False) -> None:
        # Jobs keep few tasks waiting, and take no request's place in a queue.
        self._queue_length = sys.maxsize if for_batch else config.queue_length
        self._queued = metrics.batch_queued if for_batch else metrics.queued
        self._metrics = metrics
        # Of each device's latest worker, even while it has none.
        self.facts = dict(sorted(facts.items()))
        self._by_epoch: dict[str, Link] = {}
        # By device: the link, if there was one, to a worker that has been given up but has not exited.
        self._stuck: dict[int, list[Link]] = {}
        self._awaited_until: dict[int, float] = {}
        self._regions: dict[int, Mappable] = {}
        self._region_numbers = itertools.count(ARENA + 1)
        self._turns = itertools.count(metrics.row)

    def join(self, facts: Facts, connection: socket.socket) -> None:
        self.facts[facts.device], queued = facts, self._queued[facts.device]
        self._by_epoch[facts.epoch] = Link(connection, facts, queued, self._queue_length, self._regions)

    def abandon(self, device: int, why: str) -> None:
        self._stuck.setdefault(device, []).extend(self._take_links(device))
        for link in self._stuck[device]:
            link.abandon(why)

    def leave(self, device: int, why: str) -> None:
        for link in (*self._take_links(device), *self._stuck.pop(device, ())):
            link.end(why)
            self._awaited_until[device] = time.monotonic() + _AWAITED_SECONDS

    async def wait_for_exiting_workers(self) -> None:
        while self._stuck or not all(link.is_up for link in self._by_epoch.values()):
            await asyncio.sleep(_POLL_SECONDS)

    def _take_links(self, device: int) -> list[Link]:
        epochs = [epoch for epoch, link in self._by_epoch.items() if link.facts.device == device]
        return [self._by_epoch.pop(epoch) for epoch in epochs]

    def links(self) -> list[Link]:
        return [link for link in self._by_epoch.values() if link.is_up]

    def holder(self, tensor_id: str) -> Link:
        link = self._by_epoch.get(epoch_in(tensor_id))
        if link is None or not link.is_up:
            raise TensorLostError(
                "the resident tensor was lost when its worker or server restarted, or it is another server's. "
                "Put it again; the SDK's put(..., restore=True) does that by itself"
            )
        return link

    def pick(self, kept_bytes: int | None = None, preferred_device: int | None = None) -> Link:
        """The shortest queue, or for a result that is kept the most room. Equals take turns."""
        links = self.links()
        if len(links) == len(self.facts) == 1:
            return links[0]
        # Otherwise each fault would move clients onto the other devices for good.
        is_away = preferred_device is not None and all(link.facts.device != preferred_device for link in links)
        if not links or (is_away and self._is_awaited(preferred_device or 0)):
            raise UnavailableError("the worker has ended, and is being replaced; try again")
        turn = next(self._turns) % len(links)
        links = links[turn:] + links[:turn]
        if kept_bytes is None:
            return min(links, key=lambda link: link.queued.total())
        for link in links:
            if link.facts.device == preferred_device and self.room(link) >= kept_bytes:
                return link
        return max(links, key=self.room)

    def _is_awaited(self, device: int) -> bool:
        is_ending = any(link.facts.device == device for link in self._by_epoch.values())
        return is_ending or time.monotonic() < self._awaited_until.get(device, 0.0)

    def room(self, link: Link) -> int:
        """For resident tensors."""
        return link.facts.limits.resident_bytes - int(self._metrics.devices[link.facts.device].resident_bytes.total())

    async def ask_holders(self, ask: Ask, tensor_ids: Iterable[str], owner: str) -> list[str]:
        """Returns the ids that no worker knows."""
        groups: dict[str, list[str]] = {}
        for tensor_id in tensor_ids:
            groups.setdefault(epoch_in(tensor_id), []).append(tensor_id)

        async def unknown_among(link: Link | None, ids: list[str]) -> list[str]:
            try:
                return await link.ask(ask, ids, owner) if link and link.is_up else ids
            except UnavailableError:
                return ids

        asked = [unknown_among(link, groups.pop(epoch)) for epoch, link in self._by_epoch.items() if epoch in groups]
        return list(itertools.chain(*await asyncio.gather(*asked), *groups.values()))

    def add_region(self, descriptor: int, nbytes: int, pin: bool) -> int:
        """Takes the descriptor over, and returns the region's number."""
        region = next(self._region_numbers)
        self._regions[region] = Mappable(descriptor, nbytes, pin)
        return region

    def drop_region(self, region: int) -> None:
        """Once no task uses it."""
        os.close(self._regions.pop(region).descriptor)
        for link in self._by_epoch.values():
            link.unmap(region)
