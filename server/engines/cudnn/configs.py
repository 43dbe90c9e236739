"""Lists cuDNN's engine configurations for a graph.

A configuration is named by engine index and knob values, because a position in a heuristic's list is not stable.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution
from convserve.server.engines.base import Candidate, EngineError, Note
from convserve.server.engines.cuda.estimates import Estimator, Method, is_depthwise
from convserve.server.engines.cudnn.constants import Attr, Kind, Mode, NumericalNote, Type
from convserve.server.engines.cudnn.library import Descriptors

Knobs = Sequence[tuple[int, int]]

_MAX_KNOBS = 24
_MAX_VALUES_PER_KNOB = 80
# This engine solves any graph, with one thread for each result, and is often the only one that need not compile.
_PLAIN_ENGINE = 0
# By engine, as measured with cuDNN 9.19 for compute capability 9.0.
_COMPILE_SECONDS, _USUAL_COMPILE_SECONDS = {49: 2.0}, 0.5
_NOTES = {
    NumericalNote.TENSOR_CORE: Note.TENSOR_CORE,
    NumericalNote.DOWN_CONVERT_INPUTS: Note.DOWN_CONVERTS,
    NumericalNote.REDUCED_PRECISION_REDUCTION: Note.REDUCED_PRECISION,
    NumericalNote.FFT: Note.FFT,
    NumericalNote.NONDETERMINISTIC: Note.NONDETERMINISTIC,
    NumericalNote.WINOGRAD: Note.WINOGRAD,
    NumericalNote.WINOGRAD_TILE_4x4: Note.WINOGRAD,
    NumericalNote.WINOGRAD_TILE_6x6: Note.WINOGRAD,
    NumericalNote.WINOGRAD_TILE_13x13: Note.WINOGRAD,
}
_NEEDS_REORDERED_OPERANDS = {
    Mode.BEHAVIOR_NOTE_REQUIRES_FILTER_INT8x32_REORDER,
    Mode.BEHAVIOR_NOTE_REQUIRES_BIAS_INT8x32_REORDER,
}


def list_candidates(
    descriptors: Descriptors, graph: int, problem: Convolution, estimator: Estimator, banned: Container[int]
) -> list[Candidate]:
    suggested = [*_suggested(descriptors, graph, Mode.HEUR_MODE_A), *_suggested(descriptors, graph, Mode.HEUR_MODE_B)]
    fallbacks = list(_suggested(descriptors, graph, Mode.HEUR_MODE_FALLBACK))
    choices = dict.fromkeys([*suggested, *_with_default_knobs(descriptors, graph), *fallbacks])
    # Engines differ more than one engine's knobs do, so they take turns, in case the tuning time runs out.
    counters: dict[int, Iterator[int]] = defaultdict(itertools.count)
    turns = {choice: (next(counters[choice[0]]) + 1) * (rank + 1) for rank, choice in enumerate(choices)}
    allowed = [choice for choice in sorted(turns, key=turns.__getitem__) if choice[0] not in banned]
    # What the heuristics suggest, and do not also keep as a fallback, was written for this kind of layer.
    specialised = {index for index, _ in suggested} - {index for index, _ in fallbacks}
    return _candidates(descriptors, graph, problem, estimator, allowed, specialised)


def list_variations(
    descriptors: Descriptors, graph: int, problem: Convolution, estimator: Estimator, index: int, knobs: Knobs
) -> list[Candidate]:
    """Lists the configurations that differ from the given one in one knob."""
    engine = _engine(descriptors, graph, index)
    choices = []
    current = dict(knobs)
    for info in descriptors.children(engine, Attr.ENGINE_KNOB_INFO, Kind.KNOB_INFO_DESCRIPTOR, _MAX_KNOBS):
        knob = descriptors.value(info, Attr.KNOB_INFO_TYPE, Type.KNOB_TYPE)
        minimum, maximum, step = (
            descriptors.value(info, name)
            for name in (Attr.KNOB_INFO_MINIMUM_VALUE, Attr.KNOB_INFO_MAXIMUM_VALUE, Attr.KNOB_INFO_STRIDE)
        )
        values = range(minimum, maximum + 1, max(step, 1))
        now = current.get(knob, minimum)
        if len(values) > _MAX_VALUES_PER_KNOB:
            nearby = {now * quarters // 4 for quarters in (1, 2, 3, 5, 6, 8, 16)} | {now - step, now + step}
            tried = [value for value in sorted(nearby) if value in values]
        else:
            tried = list(values)
        for value in tried:
            changed = tuple(sorted({**current, knob: value}.items()))
            if value != current.get(knob) and _is_supported(descriptors, graph, index, changed):
                choices.append((index, changed))
    return _candidates(descriptors, graph, problem, estimator, choices, {index})


def _candidates(
    descriptors: Descriptors,
    graph: int,
    problem: Convolution,
    estimator: Estimator,
    choices: Sequence[tuple[int, Knobs]],
    specialised: Container[int],
) -> list[Candidate]:
    worst = estimator.worst_kernel_seconds(problem)
    candidates = []
    for index, knobs in dict.fromkeys(choices):
        with suppress(EngineError):
            engine = _engine(descriptors, graph, index)
            behavior = descriptors.values(engine, Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE)
            if _NEEDS_REORDERED_OPERANDS.isdisjoint(behavior):
                name = " ".join([f"engine {index}", *(f"k{knob}={value}" for knob, value in knobs)])
                compiles = Mode.BEHAVIOR_NOTE_RUNTIME_COMPILATION in behavior
                recipe = {"engine": index, "knobs": knobs, "compiles": compiles}
                notes = _notes(descriptors, engine, problem.dtype)
                method = _method(problem, index, notes, compiles or (index in specialised and problem.groups > 1))
                estimate = estimator.kernel_seconds(problem, method)
                compiling = _COMPILE_SECONDS.get(index, _USUAL_COMPILE_SECONDS)
                candidates.append(Candidate(name, recipe, notes, compiles, estimate, worst, compiling))
    return candidates


def _method(problem: Convolution, index: int, notes: frozenset[Note], is_specialised: bool) -> Method:
    if index == _PLAIN_ENGINE:
        return Method.PLAIN_LOOPS
    if Note.TENSOR_CORE in notes:
        return Method.TENSOR_CORES
    return Method.DEPTHWISE if is_specialised and is_depthwise(problem) else Method.MATRIX_PRODUCT


def configuration(descriptors: Descriptors, graph: int, index: int, knobs: Knobs) -> int:
    choices = [
        descriptors.finalized(
            Kind.KNOB_CHOICE_DESCRIPTOR,
            (Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, knob),
            (Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, value),
        )
        for knob, value in knobs
    ]
    return descriptors.finalized(
        Kind.ENGINECFG_DESCRIPTOR,
        (Attr.ENGINECFG_ENGINE, Type.BACKEND_DESCRIPTOR, _engine(descriptors, graph, index)),
        *([(Attr.ENGINECFG_KNOB_CHOICES, Type.BACKEND_DESCRIPTOR, choices)] if choices else []),
    )


def _engine(descriptors: Descriptors, graph: int, index: int) -> int:
    return descriptors.finalized(
        Kind.ENGINE_DESCRIPTOR,
        (Attr.ENGINE_OPERATION_GRAPH, Type.BACKEND_DESCRIPTOR, graph),
        (Attr.ENGINE_GLOBAL_INDEX, Type.INT64, index),
    )


def _notes(descriptors: Descriptors, engine: int, dtype: DType) -> frozenset[Note]:
    given = descriptors.values(engine, Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE)
    notes = {note for number, note in _NOTES.items() if number in given}
    # Tensor cores round float32 operands to TF32, and cuDNN has no note that says so.
    if dtype is DType.FLOAT32 and Note.TENSOR_CORE in notes:
        notes.add(Note.TF32)
    if Note.FFT in notes:
        notes.add(Note.SPREADS_NAN)
    return frozenset(notes)


def _suggested(descriptors: Descriptors, graph: int, mode: Mode) -> Iterator[tuple[int, Knobs]]:
    try:
        heuristic = descriptors.finalized(
            Kind.ENGINEHEUR_DESCRIPTOR,
            (Attr.ENGINEHEUR_OPERATION_GRAPH, Type.BACKEND_DESCRIPTOR, graph),
            (Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, mode),
        )
        count = descriptors.count(heuristic, Attr.ENGINEHEUR_RESULTS)
        configs = descriptors.children(heuristic, Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG_DESCRIPTOR, count)
    except EngineError:
        # Not every heuristic covers every graph.
        return
    for config in configs:
        (engine,) = descriptors.children(config, Attr.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR, 1)
        choices = descriptors.children(config, Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE_DESCRIPTOR, _MAX_KNOBS)
        knobs = (
            (
                descriptors.value(choice, Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE),
                descriptors.value(choice, Attr.KNOB_CHOICE_KNOB_VALUE),
            )
            for choice in choices
        )
        yield descriptors.value(engine, Attr.ENGINE_GLOBAL_INDEX), tuple(sorted(knobs))


def _with_default_knobs(descriptors: Descriptors, graph: int) -> Iterator[tuple[int, Knobs]]:
    """Lists each engine with its default knobs, which sometimes beat every heuristic's."""
    count = descriptors.value(graph, Attr.OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)
    return ((index, ()) for index in range(count) if _is_supported(descriptors, graph, index, ()))


def _is_supported(descriptors: Descriptors, graph: int, index: int, knobs: Knobs) -> bool:
    try:
        configuration(descriptors, graph, index, knobs)
    except EngineError:
        return False
    return True
