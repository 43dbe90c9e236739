import pytest

from convserve.server.faults.history import BarredAlgorithms, CrashHistory
from convserve.server.metrics.heartbeat import Activity
from convserve.server.supervisor.slots import ProcessSlot

RUN, TRIAL = (Activity("key", "a problem", "algorithm", is_trial) for is_trial in (False, True))


@pytest.fixture
def clock():
    return [10_000.0]


@pytest.fixture
def faults(tmp_path, clock):
    return CrashHistory(tmp_path, lambda: clock[0])


def test_kill_from_outside_bars_nothing_and_a_success_clears_it(faults, tmp_path):
    for _ in range(5):
        quarantines = [faults.blame(TRIAL, killed=True) for _ in range(2)]
        assert [(each.barred, each.refused_until, each.suspected) for each in quarantines] == [(set(), 0, True)] * 2
        assert not faults.clear("key").suspected
    assert [bool(faults.blame(RUN, killed=True).refused_until) for _ in range(3)] == [False, False, True]
    assert list(tmp_path.iterdir()) == []


def test_refused_problem_gets_one_try_in_ten_minutes_and_is_forgiven_after_an_hour(faults, clock):
    assert [faults.blame(RUN, killed=False).refused_until for _ in range(3)] == [0, 0, 10_600]
    assert faults.clear("key").refused_until == 10_600
    clock[0] += 601
    assert faults.blame(RUN, killed=False).refused_until == 11_201
    clock[0] += 3601
    quarantine = faults.blame(RUN, killed=False)
    assert (quarantine.refused_until, quarantine.barred) == (0, {"algorithm"})


@pytest.mark.parametrize("content", ["", "[]", "null", '{"format": 2, "algorithms": ["other"]}', '{"format": 1}'])
def test_unreadable_bars_are_replaced(faults, tmp_path, content):
    (tmp_path / "barred").mkdir()
    (tmp_path / "barred/key.json").write_text(content)
    faults.blame(TRIAL, killed=False)
    assert BarredAlgorithms(tmp_path).read("key") == {"algorithm"}


def test_backoff_doubles_up_to_ten_seconds(monkeypatch, clock):
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    slot = ProcessSlot("the worker", 0, _started_at=clock[0])
    assert [slot.schedule_restart() for _ in range(9)] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    clock[0] += 31
    assert slot.schedule_restart() == 0.1
