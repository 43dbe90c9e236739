"""Which candidates a program's layer tries, given how they did on other problems."""

from convserve.core.options import Precision
from convserve.server.algo_cache import Trial
from convserve.server.engines.base import Candidate, Note
from convserve.server.signature import Signature
from convserve.server.tuning.shortlist import SimilarProblems, by_kind, for_first_choice, worth_compiling_ahead
from tests.support.inprocess import problem_of
from tests.support.oracle import Case


def candidate(engine, knob=0, **more):
    recipe = {"rewrites": [], "kernel": {"engine": engine, "knobs": [[0, knob]]}}
    return Candidate(f"{engine}{knob}", recipe, **{"estimate": 1.0, **more})


CANDIDATES = [
    *(candidate(engine, knob) for knob in range(6) for engine in ("first", "close", "slow")),
    *(candidate(engine, compiles=True) for engine in ("compiled", "worse")),
]
SECONDS = {"first": 1.0, "close": 1.1, "slow": 2.0, "compiled": 1.6, "worse": 1.7}


def signature(batch=2, channels=64, taps=3):
    case = Case((batch, channels, 40, 40), (64, channels, taps, taps))
    return Signature(problem_of(case, "forward"), Precision.FULL, False, 2**30, "", timed=True)


def names(listed):
    return {each.candidate.name for each in listed}


def after(*signatures):
    similar = SimilarProblems()
    for each in signatures:
        similar.add(each, [Trial("", c.name, c.recipe, (), seconds=SECONDS[c.name[:-1]]) for c in CANDIDATES])
    return similar


FIRST = {f"first{knob}" for knob in range(4)}
ONE_OF_EACH = FIRST | {"close0", "slow0", "compiled0", "worse0"}
WINNERS = FIRST | {f"close{knob}" for knob in range(4)} | {"compiled0"}


def test_kind_is_dropped_after_two_losses_on_similar_problems_only():
    listed = by_kind(CANDIDATES)
    assert names(after().shortlist(signature(), listed)) == ONE_OF_EACH
    assert names(after(signature()).shortlist(signature(), listed)) == WINNERS | ONE_OF_EACH
    similar = after(signature(), signature(channels=128))
    assert names(similar.shortlist(signature(batch=8), listed)) == WINNERS
    for unlike in (signature(batch=256), signature(taps=11), signature(channels=3)):
        assert names(similar.shortlist(unlike, listed)) == ONE_OF_EACH


def test_loser_returns_where_its_estimate_is_far_better():
    listed = by_kind([candidate("first"), candidate("slow", estimate=0.01)])
    assert names(after(signature(), signature()).shortlist(signature(), listed)) == {"first0", "slow0"}


def test_untried_kinds_are_compiled_ahead_for_two_layers_only():
    similar = after()
    shortlists = similar.expected_shortlists([(signature(), by_kind(CANDIDATES))] * 3)
    assert list(map(names, shortlists)) == [ONE_OF_EACH, ONE_OF_EACH, FIRST]
    assert names(similar.shortlist(signature(), by_kind(CANDIDATES))) == ONE_OF_EACH


def test_first_choice_is_between_the_best_estimate_and_one_generated_kernel():
    generated = [candidate(name, compiles=True, compile_seconds=0.1) for name in ("tile", "other")]
    assert names(for_first_choice(by_kind(CANDIDATES))) == {"first0"}
    assert names(for_first_choice(by_kind([*CANDIDATES, *generated]))) == {"first0", "tile0"}


def test_slow_compilers_are_left_out_where_they_cannot_gain():
    def ahead(ready_seconds):
        compiled = (("quick", 0.1), ("usual", 0.5), ("long", 2))
        others = [candidate(name, compiles=True, compile_seconds=seconds, estimate=4e-6) for name, seconds in compiled]
        return names(worth_compiling_ahead(by_kind([candidate("first", estimate=ready_seconds), *others])))

    assert (ahead(4e-6), ahead(8e-6)) == ({"quick0"}, {"quick0", "usual0"})
    assert "long0" in names(by_kind([candidate("first"), candidate("long", compiles=True, compile_seconds=2)]))


def test_only_our_own_fft_is_listed():
    ffts = {"ours": {Note.FFT}, "vendors": {Note.FFT, Note.SPREADS_NAN}}
    assert names(by_kind([candidate(name, notes=frozenset(notes)) for name, notes in ffts.items()])) == {"ours0"}


def own(tiling, estimate):
    recipe = {"rewrites": [], "kernel": {"template": "mma", "tiling": [tiling]}}
    return Candidate(f"mma {tiling}", recipe, frozenset({Note.TENSOR_CORE}), True, estimate, compile_seconds=0.2)


def test_tilings_of_one_template_are_one_kind():
    assert [each.rank for each in by_kind([own(tiling, 1) for tiling in range(6)])] == [0, 1, 2, 3]


def test_first_choice_waits_for_a_kernel_on_tensor_cores_only_if_it_should_gain_much():
    ready = Candidate("ready", {"rewrites": [], "kernel": {}}, estimate=1)
    assert names(for_first_choice(by_kind([ready, own(1, 0.9)]))) == {"ready"}
    assert names(for_first_choice(by_kind([ready, own(1, 0.3)]))) == {"ready", "mma 1"}
