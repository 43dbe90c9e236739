"""Has every worker prepare a program that is being loaded, before it takes traffic."""

import logging
import pickle
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from convserve.core.errors import (
    ConvError,
    InvalidArgumentError,
    ProgramNotFoundError,
    StorageError,
    TooLargeError,
    UnavailableError,
)
from convserve.core.graph import shape_text
from convserve.core.graph_rules import input_specs
from convserve.server.programs.store import StoredProgram
from convserve.server.programs.used_shapes import CallShape
from convserve.server.requests.app import AppContext
from convserve.server.requests.operands import OperandSource
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import prepare_program, program_input
from convserve.server.requests.worker_client import PendingOutcome
from convserve.server.tasks import TaskContext, WarmProgram

log = logging.getLogger(__name__)


def warm_tasks(app: AppContext, program: StoredProgram, named: Sequence[CallShape]) -> dict[CallShape, WarmProgram]:
    """The shapes that the load names, and those of the earlier version that the new one takes. It reads the disk."""
    name, tasks, earlier = program.header.name, {}, None
    used = app.programs.shapes.read(name)
    with suppress(ProgramNotFoundError, StorageError):
        earlier = app.programs.get(name)
    # A load that names no shapes keeps those that were named before.
    kept = named or [each.inputs for each in used if each.is_named]
    for shapes in dict.fromkeys([*kept, *(each.inputs for each in used if earlier)]):
        try:
            inputs = input_specs(program.header.graph, shapes)
            sources = {program_input(position): OperandSource(chunked=True) for position in range(len(inputs))}
            prepared = prepare_program(program, inputs, sources, streaming=True)
            for worker in list(app.workers.infos.values()):
                worker.limits.check(prepared.largest_bytes, prepared.operations)
        except (InvalidArgumentError, TooLargeError) as error:
            if shapes in named:
                raise _explained(error, shapes) from None
        else:
            earlier_call = earlier.task(inputs) if earlier and shapes not in kept else None
            tasks[shapes] = WarmProgram(
                program.task(inputs), str(app.programs.path_of(name)), shapes in kept, earlier_call
            )
    return tasks


async def warm(
    app: AppContext, info: RequestInfo, tasks: Mapping[CallShape, WarmProgram], named: Sequence[CallShape]
) -> None:
    for shapes, task in tasks.items():
        try:
            await _run_on_every_worker(app, info, task)
        except ConvError as error:
            # A device that cannot hold both versions could otherwise never change to the new one.
            if shapes in named or not isinstance(error, TooLargeError):
                raise _explained(error, shapes) from None
            log.warning("program %s is not warmed for %s: %s", task.call.name, shapes, error)


async def _run_on_every_worker(app: AppContext, info: RequestInfo, task: WarmProgram) -> None:
    if not (workers := app.workers.available()):
        raise UnavailableError("the worker has ended, and is being replaced; try again")
    context = TaskContext(time.monotonic(), False, None, info.caller.identity, info.request_id, info.deadline)
    running = []
    try:
        for worker in workers:
            pending = PendingOutcome()
            running.append((worker, worker.run(pickle.dumps(task), (), context, pending.set), pending))
        for _, _, pending in running:
            await pending.get()
    finally:
        for worker, call_id, _ in running:
            worker.cancel(call_id)


def _explained(error: ConvError, shapes: CallShape) -> ConvError:
    at = ", ".join(map(shape_text, shapes))
    return type(error)(f"the program cannot be prepared for {at}, so any earlier version goes on serving: {error}")
