"""Has every worker prepare a program that is being loaded, before it takes traffic."""

import pickle
import time
from collections.abc import Sequence

from convserve.core.errors import ConvError, InvalidArgumentError, TooLargeError, UnavailableError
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


def warm_tasks(app: AppContext, program: StoredProgram, named: Sequence[CallShape]) -> list[WarmProgram]:
    """The shapes that the load names, and those of the earlier version that the new one takes. It reads the disk."""
    name, tasks = program.header.name, []
    used = app.programs.shapes.read(name)
    # A load that names no shapes keeps those that were named before.
    for_batching = named or [each.inputs for each in used if each.is_named]
    for shapes in dict.fromkeys([*named, *(each.inputs for each in used)]):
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
            tasks.append(WarmProgram(program.task(inputs), str(app.programs.path_of(name)), shapes in for_batching))
    return tasks


async def warm(app: AppContext, info: RequestInfo, tasks: Sequence[WarmProgram]) -> None:
    """The workers take each task side by side."""
    for task in tasks:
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
        except ConvError as error:
            raise _explained(error, tuple(spec.shape for spec in task.call.inputs)) from None
        finally:
            for worker, call_id, _ in running:
                worker.cancel(call_id)


def _explained(error: ConvError, shapes: CallShape) -> ConvError:
    at = ", ".join(map(shape_text, shapes))
    return type(error)(f"the program cannot be prepared for {at}, so any earlier version goes on serving: {error}")
