"""Follows how programs are used, and from that decides what to prepare and tune in the background."""

import logging
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from weakref import WeakKeyDictionary

from convserve.core.errors import ConvError, InvalidArgumentError, ProgramNotFoundError
from convserve.core.graph_rules import input_specs
from convserve.core.options import Tuning
from convserve.server.engines.base import EngineError
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.programs.store import ProgramStore
from convserve.server.runtime.batch_sizes import ReadyShape, size_for, standard_sizes
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.program_builder import ProgramBuilder
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.runtime.shared_steps import Steps
from convserve.server.tasks import RunProgram, WarmProgram
from convserve.server.tuning.queue import Priority

# A batch size that comes this often in a row gets an executable of its own. A shape keeps few of those.
_REPEATS_FOR_OWN_SIZE, _MAX_OWN_SIZES = 16, 4
# A size that no call needs is left out if a run would take longer than this, or more than this share of the cache.
_MAX_RUN_SECONDS, _MAX_CACHE_SHARE = 2.0, 1 / 8
# How often a use is written to disk, and what has failed or was left out is considered again.
_MEMORY_SECONDS = 60.0

log = logging.getLogger(__name__)


class ProgramUpkeep:
    def __init__(
        self,
        builder: ProgramBuilder,
        cache: ProgramCache,
        store: ProgramStore,
        metrics: DeviceMetrics,
        max_operations: float,
        on_host: bool,
    ) -> None:
        self._builder, self._cache, self._store, self._metrics = builder, cache, store, metrics
        self._max_operations, self._on_host = max_operations, on_host
        # The calls to prepare, and whether the sizes for batching go with each.
        self._wanted: dict[RunProgram, bool] = {}
        self._untuned: dict[Executable, ReadyShape] = {}
        self._tuning: Executable | None = None
        # What has been dealt with lately, so that a call which repeats costs one lookup.
        self._seen: WeakKeyDictionary[Executable | ReadyShape, set[object]] = WeakKeyDictionary()
        self._seen_since = 0.0

    def has_work(self, priority: Priority) -> bool:
        return bool(self._wanted if priority is Priority.WARMING else self._untuned)

    def next_work(self, priority: Priority) -> Steps[None]:
        """One piece of work, of which there must be some. The executable that has run most is tuned first."""
        if priority is Priority.WARMING:
            return self._logging_failure(self._prepare(task := next(iter(self._wanted)), self._wanted.pop(task)), task)
        self._tuning = executable = max(self._untuned, key=lambda each: each.runs)
        shape = self._untuned.pop(executable)
        return self._logging_failure(self._tune(shape, executable), shape.task_for(executable.size))

    def note_run(self, shape: ReadyShape, task: RunProgram, executable: Executable) -> None:
        executable.runs += 1
        self._cache.touch(shape, task.path)
        if self._is_new(executable, task.name):
            shape.used_at = time.monotonic()
            self._note_untuned(shape, executable)
            self._record(task, shape, executable.size)

    def note_lone_call(self, shape: ReadyShape, task: RunProgram) -> None:
        batch = shape.samples_of(task)
        shape.latest_batch, shape.repeats = batch, shape.repeats + 1 if batch == shape.latest_batch else 1
        if batch not in shape.executables:
            is_steady = shape.repeats >= _REPEATS_FOR_OWN_SIZE
            self._want(shape, task, [batch if is_steady else size_for(batch, task.max_batch, self._on_host)])

    def note_waiting(self, shape: ReadyShape, task: RunProgram, samples: int) -> None:
        """Several calls with that many samples in all could run together."""
        shape.repeats = 0
        if samples not in shape.executables and self._is_new(shape, ("waiting", samples)):
            sizes = standard_sizes(task.max_batch, self._on_host)
            below = max(size for size in sizes if size <= samples)
            self._want(shape, task, [below, min(size for size in sizes if size >= samples)])

    def warm(self, task: WarmProgram) -> Steps[None]:
        """Fails if the call itself cannot be prepared."""
        if earlier := task.earlier_call:
            ready = self._cache.find(earlier)
            if not (ready and ready.samples_of(earlier) in ready.executables):
                return
        shape = yield from self._ensure(task.call)
        self._cache.follow_move(task.call, task.final_path)
        if task.for_batching:
            self._note_untuned(shape, shape.executables[shape.samples_of(task.call)])
            yield from self._prepare_for_batching(shape, task.call)

    def want_used_shapes(self) -> None:
        """Queues the shapes that the stored programs were last called with, the latest first."""
        store = self._store
        programs = store.all() if store.shapes else []
        used = [(each, stored) for stored in programs for each in store.shapes.read(stored.header.name)]
        for each, stored in sorted(used, key=lambda pair: -pair[0].last_used):
            try:
                self._wanted[stored.task(input_specs(stored.header.graph, each.inputs))] = each.is_named
            except InvalidArgumentError:
                log.debug("program %s no longer takes %s", stored.header.name, each.inputs)

    def housekeeping(self, now: float) -> None:
        if now - self._seen_since >= _MEMORY_SECONDS:
            self._seen_since = now
            self._seen.clear()
        self._untuned = {each: shape for each, shape in self._untuned.items() if _is_ready(shape, each)}
        self._report()

    def _is_new(self, subject: Executable | ReadyShape, fact: object) -> bool:
        if fact in (facts := self._seen.setdefault(subject, set())):
            return False
        facts.add(fact)
        return True

    def _record(self, task: RunProgram, shape: ReadyShape, size: int) -> None:
        # A job calls its own copy of a program.
        if Path(task.path) == self._store.path_of(task.name):
            self._store.shapes.add(task.name, [tuple(spec.shape for spec in shape.task_for(size).inputs)])

    def _note_untuned(self, shape: ReadyShape, executable: Executable) -> None:
        policy = shape.task.policy
        if not (
            policy.tuning is Tuning.OFF or policy.deterministic or executable.is_tuned or executable is self._tuning
        ):
            self._untuned[executable] = shape
            self._report()

    def _report(self) -> None:
        self._metrics.untuned_programs.set(len(self._untuned) + bool(self._tuning))

    def _want(self, shape: ReadyShape, task: RunProgram, sizes: Iterable[int]) -> None:
        for size in sizes:
            if size not in shape.executables and self._is_new(shape, size):
                self._wanted.setdefault(task.with_batch(size), False)

    def _prepare(self, task: RunProgram, for_batching: bool) -> Steps[None]:
        """Nobody waits for this, so it never takes the place of a shape that is in use."""
        cache = self._cache
        if shape := cache.find(task):
            if self._is_affordable(shape, shape.samples_of(task)):
                shape = yield from self._ensure(task)
                self._record(task, shape, shape.samples_of(task))
                self._drop_spare_size(shape, task)
        elif not cache.is_full:
            cache.make_first_to_go(shape := (yield from self._ensure(task)))
        if not cache.has_loads:
            cache.trim()
        if shape and for_batching:
            yield from self._prepare_for_batching(shape, task)

    def _prepare_for_batching(self, shape: ReadyShape, task: RunProgram) -> Steps[None]:
        for size in standard_sizes(task.max_batch, self._on_host) if shape.is_separable and task.max_batch > 1 else ():
            if size <= task.max_batch and self._is_affordable(shape, size):
                yield from self._logging_failure(self._ensure(task.with_batch(size)), task.with_batch(size))

    def _ensure(self, task: RunProgram) -> Steps[ReadyShape]:
        while not ((shape := self._cache.find(task)) and shape.samples_of(task) in shape.executables):
            yield from self._builder.build(task)
        return shape

    def _is_affordable(self, shape: ReadyShape, size: int) -> bool:
        if not shape.executables or size in shape.executables:
            return False
        nearest = min(shape.executables.values(), key=lambda each: abs(each.size - size))
        ratio, cache = size / nearest.size, self._cache
        room = cache.free_bytes + cache.bytes_unused_since(time.monotonic() - 2 * _MEMORY_SECONDS)
        # A smaller size spares its calls the padding, and takes less than what is there.
        return ratio < 1 or (
            ratio * nearest.nbytes <= min(room, _MAX_CACHE_SHARE * cache.max_bytes)
            and ratio * nearest.seconds <= _MAX_RUN_SECONDS
            and ratio * nearest.guard.operations <= self._max_operations
        )

    def _drop_spare_size(self, shape: ReadyShape, task: RunProgram) -> None:
        standard = standard_sizes(task.max_batch, self._on_host)
        own = [each for size, each in shape.executables.items() if size not in standard]
        if len(own) > _MAX_OWN_SIZES and task.batch not in standard:
            self._cache.drop(shape, own[0])

    def _tune(self, shape: ReadyShape, executable: Executable) -> Steps[None]:
        try:
            with closing(self._builder.build(shape.task_for(executable.size), is_final=True)) as steps:
                for awaited in steps:
                    yield awaited
                    if not _is_ready(shape, executable):
                        return
        finally:
            self._tuning = None
            self._report()

    def _logging_failure(self, steps: Steps[object], task: RunProgram) -> Steps[None]:
        try:
            yield from steps
        except (ConvError, EngineError) as error:
            # A stored shape may suit only an earlier version.
            level = logging.DEBUG if isinstance(error, ProgramNotFoundError | InvalidArgumentError) else logging.WARNING
            shapes = [spec.shape for spec in task.inputs]
            log.log(level, "program %s is not prepared further for %s: %s", task.name, shapes, error)


def _is_ready(shape: ReadyShape, executable: Executable) -> bool:
    return shape.executables.get(executable.size) is executable
