from types import SimpleNamespace

from convserve.server.algo_cache import Entry
from convserve.server.searches import Searches, Urgency


def test_abandoned_search_gives_up_its_memory_when_overtaken_and_ends_when_idle():
    searches, holding, finished = Searches(), set(), []

    def ask(name):
        def steps():
            holding.add(name)
            try:
                yield
                yield
            finally:
                holding.remove(name)
            finished.append(name)
            return Entry(())

        waiter = SimpleNamespace(abandoned=False, is_batch=False, resume=lambda: None)
        searches.join(name, steps, quick=False).waiters.append(waiter)
        return waiter

    for name in "abc":
        waiter = ask(name)
        assert searches.step(Urgency.REQUEST)
        assert holding == {name}
        waiter.abandoned = True
    ask("never begun").abandoned = True
    assert not searches.step(Urgency.BATCH)
    while searches.step(Urgency.NOBODY):
        assert len(holding) <= 1
    assert finished == ["c", "a", "b"]
