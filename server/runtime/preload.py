"""Rebuilds the most recently used plans at start-up, so that no request waits for one."""

import itertools
import logging
import time

from convserve.core.problem import Problem
from convserve.server.engines.base import DeviceLostError, Plan
from convserve.server.engines.device import Device
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.memory.transposition import transpositions
from convserve.server.runtime.planner import Planner

# A run on more than this would cost more than loading its kernels does.
_MAX_WARM_UP_BYTES = 2**29

log = logging.getLogger(__name__)


def preload(device: Device, memory: MemoryPool, planner: Planner, max_entries: int, seconds: float) -> int:
    """Returns how many cache entries it rebuilt."""
    deadline, count = time.monotonic() + seconds, 0
    for choices in itertools.islice(filter(None, planner.last_used()), max_entries if seconds else 0):
        try:
            for choice in choices:
                choice.guard.begin(choice.trial.algorithm_id)
                plan = planner.plan(choice.problem, choice.trial)
                for transposition in filter(None, transpositions(choice.signature.problem, choice.problem)):
                    device.copier(transposition.copy)
                if not device.shares_host_memory:
                    _warm_up(device, memory, choice.problem, plan)
            count += 1
        except DeviceLostError:
            raise
        except Exception as error:
            # The first request for it reports or mends the fault.
            log.debug("%s is not preloaded: %r", choices[0].signature.problem, error)
        if time.monotonic() > deadline:
            break
    return count


def _warm_up(device: Device, memory: MemoryPool, problem: Problem, plan: Plan) -> None:
    """A device loads a kernel on its first launch. The run also stocks the pool with blocks of the right sizes."""
    sizes = [spec.nbytes for spec in (*problem.inputs, problem.output)]
    if sum(sizes) + plan.workspace_bytes > _MAX_WARM_UP_BYTES:
        return
    blocks: list[Block] = []
    try:
        for nbytes in sizes:
            blocks.append(memory.acquire(nbytes))
        *inputs, output = (block.address for block in blocks)
        plan.run(inputs, output, memory.workspace(plan.workspace_bytes))
        device.synchronize()
    finally:
        for block in blocks:
            memory.release(block)
