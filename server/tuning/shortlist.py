"""Picks the few candidates worth trying for a layer of a program, from how they did on similar problems."""

import math
import statistics
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from convserve.core.problem import RELU, Convolution
from convserve.server.algo_cache import Trial
from convserve.server.engines.base import Candidate, Note
from convserve.server.engines.rewrites.recipes import kernel_of, kind_of
from convserve.server.signature import Signature
from convserve.server.tuning.compile_costs import compiles_for_long, compiles_quickly, may_repay_compiling
from convserve.server.tuning.probes import FAR_SLOWER

# A kind is left out once it has been this far behind the winner on this many similar problems, and never closer.
_CLOSE_RATIO, _MIN_LOSSES = 1.2, 2
_LARGE_GAIN_SHARE = 0.5
_SETTINGS_PER_KIND, _COMPILED_KINDS = 4, 3
# Problems whose operations differ by more than this factor say nothing about each other.
_SIMILAR_OPERATIONS = 16
_SMALL_FILTER_TAPS, _FEW_TERMS, _FEW_CHANNELS = 9, 49, 8
_MAX_GROUPS, _MAX_PER_GROUP = 256, 64


class Listed(NamedTuple):
    kind: str
    candidate: Candidate
    # How many of its kind are listed ahead of it.
    rank: int
    kernel: str


class _Outcome(NamedTuple):
    operations: int
    # For each kind that was tried, its best time over the winner's.
    ratios: dict[str, float]


def by_kind(candidates: Sequence[Candidate]) -> list[Listed]:
    """The first few of each kind, in the same order. A kernel that compiles for long gives way to its like."""
    counts, listed = Counter[str](), []
    # A vendor's FFT loses by far on a network's filters, and would end batching if it won.
    candidates = [each for each in candidates if Note.SPREADS_NAN not in each.notes]
    if any(each.compiles and not (compiles_quickly(each) or compiles_for_long(each)) for each in candidates):
        candidates = [each for each in candidates if not compiles_for_long(each)]
    for candidate in candidates:
        if (rank := counts[kind := kind_of(candidate.recipe)]) < _SETTINGS_PER_KIND:
            listed.append(Listed(kind, candidate, rank, kernel_of(candidate.recipe)))
        counts[kind] += 1
    return listed


def worth_compiling_ahead(listed: Sequence[Listed]) -> list[Listed]:
    """By their estimates. A search compiles others once it has found the ready kernels slower than those say."""
    ready = min(
        (each.candidate.estimate or math.inf for each in listed if not each.candidate.compiles), default=math.inf
    )
    return [each for each in listed if each.candidate.compiles and may_repay_compiling(each.candidate, ready)]


def for_first_choice(listed: Sequence[Listed]) -> list[Listed]:
    """The best by estimate, and a generated kernel if there is one: estimates cannot tell where that wins."""
    generated = next((each for each in listed if _may_beat(each.candidate, listed[0].candidate)), None)
    return [*listed[:1], *([generated] if generated and generated is not listed[0] else [])]


def _may_beat(candidate: Candidate, first: Candidate) -> bool:
    """A kernel for tensor cores is listed for most small layers, which could not all wait for a compiler."""
    gains_much = (candidate.estimate or 0) < _LARGE_GAIN_SHARE * (first.estimate or math.inf)
    return compiles_quickly(candidate) and (gains_much or Note.TENSOR_CORE not in candidate.notes)


class SimilarProblems:
    def __init__(self) -> None:
        self._outcomes: OrderedDict[Hashable, deque[_Outcome]] = OrderedDict()

    def add(self, signature: Signature, trials: Iterable[Trial]) -> None:
        """Takes a search's trials, before those that were never run are marked as rejected."""
        tried = [trial for trial in trials if trial.seconds or trial.rejection]
        times = [(math.inf, math.inf) if each.rejection else _both_times(each) for each in tried]
        best = [min(column) for column in zip(*times, strict=True)]
        ratios: dict[str, float] = {}
        for trial, own in zip(tried, times, strict=True):
            ratio = math.inf if trial.rejection else min(own[0] / best[0], own[1] / best[1])
            kind = kind_of(trial.recipe)
            ratios[kind] = min(ratios.get(kind, math.inf), ratio)
        self._record(_group_of(signature), _Outcome(signature.problem.operations, ratios))

    def shortlist(self, signature: Signature, listed: Sequence[Listed]) -> list[Listed]:
        ratios = _ratios_by_kind(signature, self._outcomes.get(_group_of(signature), ()))
        good = {listed[0].kind, *_good_kinds(listed, ratios)} if listed else set()
        # A kernel that must be compiled is tried behind a second route only once it has done well.
        good_kernels = {each.kernel for each in listed if each.kind in good}
        firsts = {each.kernel: each for each in reversed(listed)}

        def is_worth_trying(each: Listed) -> bool:
            is_cheap = not each.candidate.compiles or firsts[each.kernel] is each or each.kernel in good_kernels
            return is_cheap and not each.rank and len(ratios.get(each.kind, ())) < _MIN_LOSSES

        kept = [each for each in listed if each.kind in good or is_worth_trying(each)]
        # A problem can be unlike its group in a way that only the estimates show.
        cheapest = min((each.candidate.estimate or 0 for each in kept), default=0)
        return kept + [each for each in listed if FAR_SLOWER * (each.candidate.estimate or math.inf) < cheapest]

    def expected_shortlists(self, layers: Sequence[tuple[Signature, Sequence[Listed]]]) -> list[list[Listed]]:
        """For searches that will run in this order, if each kind that is still to be tried then loses."""
        future, shortlists = SimilarProblems(), []
        for group in {_group_of(signature) for signature, _ in layers} & self._outcomes.keys():
            future._outcomes[group] = self._outcomes[group].copy()
        for signature, listed in layers:
            shortlists.append(future.shortlist(signature, listed))
            losses = {each.kind: math.inf for each in shortlists[-1]}
            future._record(_group_of(signature), _Outcome(signature.problem.operations, losses))
        return shortlists

    def _record(self, group: Hashable, outcome: _Outcome) -> None:
        self._outcomes.setdefault(group, deque(maxlen=_MAX_PER_GROUP)).append(outcome)
        self._outcomes.move_to_end(group)
        if len(self._outcomes) > _MAX_GROUPS:
            self._outcomes.popitem(last=False)


def _both_times(trial: Trial) -> tuple[float, float]:
    seconds = trial.seconds or math.inf
    return seconds, trial.resident_seconds or seconds


def _ratios_by_kind(signature: Signature, outcomes: Iterable[_Outcome]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {}
    own = signature.problem.operations
    for operations, by_kind in outcomes:
        if max(own, operations) <= _SIMILAR_OPERATIONS * min(own, operations):
            for kind, ratio in by_kind.items():
                ratios.setdefault(kind, []).append(ratio)
    return ratios


def _good_kinds(listed: Sequence[Listed], ratios: Mapping[str, Sequence[float]]) -> set[str]:
    compiles = {kind: candidate.compiles for kind, candidate, *_ in listed if kind in ratios}
    close = {kind for kind in compiles if min(ratios[kind]) <= _CLOSE_RATIO}
    # Compiling costs far more than a trial, so few such kinds stay. The best may, even if it is not close.
    compiled = [kind for kind in compiles if compiles[kind] and min(ratios[kind]) < FAR_SLOWER]
    compiled.sort(key=lambda kind: statistics.median(ratios[kind]))
    promising = {each.kind for each in worth_compiling_ahead(listed)}
    leaders = [kind for kind in compiled if kind in close][:_COMPILED_KINDS]
    return {*close.difference(compiled), *leaders, *promising.intersection(compiled[:1])}


def _group_of(signature: Signature) -> Hashable:
    problem = signature.problem
    if not isinstance(problem, Convolution):
        return problem
    return (
        (signature.precision, signature.workspace_limit),
        (problem.direction, problem.dtype, problem.data_storage, problem.rank),
        (problem.has_epilogue, problem.activation in (None, RELU)),
        (problem.groups > 1, problem.reduction_length <= _FEW_TERMS or problem.channels < _FEW_CHANNELS),
        max(math.prod(problem.w_size) - 1, 0) // _SMALL_FILTER_TAPS and math.prod(problem.w_size).bit_length(),
    )
