import gc
import sys
from dataclasses import dataclass

import pytest

from convserve.server.algo_cache import TuningResult
from convserve.server.tuning.queue import Priority, SearchQueue


@dataclass(eq=False)
class Waiter:
    owner: str
    is_job: bool
    resumed: int = 0

    @property
    def priority(self):
        return Priority.JOB if self.is_job else Priority.REQUEST

    def resume(self):
        self.resumed += 1


class Recorded(SearchQueue):
    """Every search takes three steps."""

    def __init__(self):
        super().__init__()
        self.holding, self.finished = set(), []

    def steps(self, name):
        self.holding.add(name)
        try:
            yield
            yield
        finally:
            self.holding.remove(name)
        self.finished.append(name)
        return TuningResult(())

    def ask(self, name, owner="", quick=False, is_job=False):
        search, waiter = self.join(name, lambda: self.steps(name), quick), Waiter(owner, is_job)
        self.add_waiter(search, waiter)
        return search, waiter

    def finish(self, most_holding=1):
        while self.step(self.priority()):
            assert len(self.holding) <= most_holding
        assert not self
        return self.finished


def test_abandoned_search_gives_up_its_memory_when_overtaken_and_ends_when_idle():
    searches = Recorded()
    for name in "abc":
        waiting = searches.ask(name)
        assert searches.step(Priority.REQUEST)
        assert searches.holding == {name}
        searches.remove_waiter(*waiting)
    searches.remove_waiter(*searches.ask("never begun"))
    assert not searches.step(Priority.JOB)
    assert searches.finish() == ["c", "a", "b"]


@pytest.mark.parametrize("kind", [{}, {"quick": True}, {"is_job": True}])
def test_identities_take_turns(kind):
    searches = Recorded()
    for name in ("a1", "a2", "a3", "a4"):
        searches.ask(name, "alice", **kind)
    searches.step(Priority.JOB)
    for name, owner in (("b1", "bob"), ("b2", "bob"), ("c1", "carol")):
        searches.ask(name, owner, **kind)
    assert searches.finish() == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


def test_shared_search_runs_once_at_its_earliest_turn():
    searches = Recorded()
    waiters = [searches.ask(name, "alice")[1] for name in ("a1", "a2", "shared", "shared")]
    waiters += [searches.ask("shared", "bob")[1], searches.ask("shared", "bob", is_job=True)[1]]
    assert searches.finish() == ["a1", "shared", "a2"]
    assert [waiter.resumed for waiter in waiters] == [1] * 6


def test_abandoning_a_begun_search_does_not_keep_the_turn():
    searches = Recorded()
    first = searches.ask("a1", "alice")
    searches.ask("a2", "alice")
    searches.ask("b1", "bob")
    searches.step(Priority.REQUEST)
    searches.remove_waiter(*first)
    assert searches.finish() == ["b1", "a2", "a1"]


@pytest.mark.parametrize(
    ("owner", "order"), [("alice", ["q1", "q2", "q3", "full"]), ("bob", ["q1", "full", "q2", "q3"])]
)
def test_quick_searches_overtake_but_do_not_starve_another_identity(owner, order):
    searches = Recorded()
    searches.ask("full", owner)
    searches.step(Priority.REQUEST)
    for name in ("q1", "q2", "q3"):
        searches.ask(name, "alice", quick=True)
    assert searches.finish(most_holding=2) == order


def test_requests_go_before_jobs_and_jobs_before_the_background():
    searches = Recorded()
    for name in ("idle", "promoted", "idle"):
        searches.add_background(name, lambda name=name: searches.steps(name))
    assert searches.priority() is Priority.BACKGROUND
    searches.ask("job", is_job=True)
    assert searches.priority() is Priority.JOB
    searches.ask("promoted")
    assert searches.finish() == ["promoted", "job", "idle"]


@pytest.mark.parametrize("awaited", [False, True])
def test_work_between_requests_does_not_grow_with_the_queue(awaited):
    def lines_run(queued):
        searches, lines = Recorded(), []
        for name in range(queued):
            searches.ask(name) if awaited else searches.add_background(name, lambda: searches.steps("idle"))

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        # A garbage collection would add the lines of other tests' finalizers and of Hypothesis's callback.
        gc.disable()
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            searches.priority()
            searches.add_background(1, lambda: searches.steps("idle"))
            for _ in range(4):
                searches.step(searches.priority())
        finally:
            sys.settrace(before)
            gc.enable()
        return len(lines)

    assert lines_run(500) == lines_run(5)
